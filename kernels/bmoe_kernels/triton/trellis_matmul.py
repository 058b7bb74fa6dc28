"""One block of the tensor-core matmul for trellis-coded weights, which are decoded once for all of its tokens."""

import triton
import triton.language as tl

from .butterfly import broadcast_to_slots
from .packing import Bank, BankShape
from .quantization import QuantizedRows, locate_row_codes
from .trellis import MAX_RATE, decode_interleaved, find_row_tiles, load_index_words


@triton.jit
def _decode_half(index_words: tl.tuple, HALF: tl.constexpr, RATE: tl.constexpr) -> tl.tensor:
    """Return word `HALF` of each of the four pairs of quads, in two new dimensions of size 2."""
    even_words = tl.join(decode_interleaved(index_words, 0, HALF, RATE), decode_interleaved(index_words, 2, HALF, RATE))
    odd_words = tl.join(decode_interleaved(index_words, 1, HALF, RATE), decode_interleaved(index_words, 3, HALF, RATE))
    return tl.join(even_words, odd_words)


@triton.jit
def _decode_chunk(index_words: tl.tuple, row_tile_mask: tl.tensor, RATE: tl.constexpr) -> tl.tensor:
    """Return the interleaved int8 values (16 m, 32 n) of `index_words` (m, n, 16), zero outside `row_tile_mask`."""
    ROW_TILES: tl.constexpr = index_words[0].shape[0]
    BLOCKS: tl.constexpr = index_words[0].shape[1]
    words = tl.join(_decode_half(index_words, 0, RATE), _decode_half(index_words, 1, RATE))
    words = tl.where(row_tile_mask[:, None, None, None, None, None], words, 0)
    # The compiler reduces splitting a word into its bytes to a change of type.
    even_bytes = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd_bytes = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    values = tl.join(even_bytes, odd_bytes).reshape(ROW_TILES, BLOCKS, 16, 32)
    return values.permute(0, 2, 1, 3).reshape(16 * ROW_TILES, 32 * BLOCKS)


@triton.jit
def _accumulate_at_rate(
    x: QuantizedRows,
    token: tl.tensor,
    token_mask: tl.tensor,
    words: tl.tensor,
    row_tile_mask: tl.tensor,
    block_count: tl.tensor,
    sums: tl.tensor,
    RATE: tl.constexpr,
    PIPELINE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Add the products of the row tiles in `row_tile_mask`, which are at `RATE`, to `sums` (rows, tokens)."""
    CHUNK_SIZE: tl.constexpr = x.columns.chunk_size
    BLOCKS: tl.constexpr = CHUNK_SIZE // 32
    row = tl.arange(0, 16)[None, None, :]
    input_rows = locate_row_codes(x, token)[None, :]
    for first_block in tl.range(0, block_count, BLOCKS, num_stages=PIPELINE_DEPTH):
        block = first_block + tl.arange(0, BLOCKS)[None, :, None]
        mask = row_tile_mask[:, None, None] & (block < block_count)
        index_words = load_index_words(words[:, None, None], block, row, block_count, mask, RATE)
        # The inputs are zero past the stored blocks, where the decoded values are arbitrary.
        column = 32 * first_block + tl.arange(0, CHUNK_SIZE)[:, None]
        inputs = tl.load(input_rows + column, token_mask[None, :] & (column < 32 * block_count), other=0)
        sums = tl.dot(_decode_chunk(index_words, row_tile_mask, RATE), inputs, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def multiply_trellis_block(
    x: QuantizedRows,
    token: tl.tensor,
    token_mask: tl.tensor,
    bank: Bank,
    substrate: tl.tensor,
    first_row: tl.tensor,
    scales: tl.tensor,
    shape: BankShape,
    PIPELINE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the outputs (rows, tokens), which are NaN for an invalid table entry. `scales` (rows,) are pointers.

    It makes one pass over the interleaved `x` for each distinct rate of the block's row tiles.
    """
    row_tile = tl.minimum(first_row // 16 + tl.arange(0, scales.shape[0] // 16), (shape.row_count - 1) // 16)
    words, rate, block_count, max_value = find_row_tiles(bank, substrate, row_tile, shape)
    rate_bits = tl.reduce_or(1 << tl.maximum(rate, 0), 0)
    sums = tl.zeros((scales.shape[0], token.shape[0]), tl.int32)
    for candidate_rate in tl.static_range(1, MAX_RATE + 1):
        if rate_bits >> candidate_rate & 1 != 0:
            sums = _accumulate_at_rate(
                x, token, token_mask, words, rate == candidate_rate, block_count, sums, candidate_rate, PIPELINE_DEPTH
            )
    row_scales = tl.load(scales) / max_value
    input_scales = tl.load(x.scales + token, token_mask, other=0.0)
    outputs = sums.to(tl.float32) * row_scales[:, None] * input_scales[None, :]
    return tl.where(broadcast_to_slots(rate, 16)[:, None] >= 0, outputs, float("nan"))
