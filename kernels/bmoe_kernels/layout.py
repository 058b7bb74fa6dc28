"""The memory layout of quantized matrices and angles, which is the same on every device.

A weight is `scale * (code - levels // 2) / (levels // 2)` with `0 <= code < levels`, so a scale is the magnitude of the
largest weight for any number of levels.

A matrix is split into tiles of 16 rows and 16 columns, which are stored in row-major order. With `bits` bits per code,
a tile is `bits // 2` vectors of 64 bytes. Byte `4 * row + c` of those vectors, read as one little-endian integer,
holds the codes of columns `c`, `4 + c`, `8 + c` and `12 + c`. One shift and one mask therefore yield a *quad*: four
adjacent columns of sixteen rows, which is the operand of an integer dot-product instruction.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

TILE_SIZE = 16
VECTOR_BYTES = 64
#: Keyed by the number of levels: one to five ternary planes, int4 and int8.
BITS_PER_CODE = {3: 2, 9: 4, 27: 6, 81: 8, 243: 8, 16: 4, 256: 8}
#: In checkpoints of format 1.
TRITS_PER_BYTE = 5
#: Radians between consecutive angle codes.
ANGLE_STEP = 2 * math.pi / 256
#: The largest magnitude of a quantized activation.
ACTIVATION_MAX = 127
#: A row of an 8-bit KV cache is its int8 codes, followed by a float32 scale.
KV_SCALE_BYTES = 4
#: The smallest magnitude that rounds to infinity in float16.
FLOAT16_OVERFLOW = 65520.0
#: A replayed layer runs on at most this many tokens at a time, which bounds the memory of its intermediate results.
CHUNK_TOKENS = 1024


def count_tiles(length: int) -> int:
    """Return the number of tiles that cover `length` rows or columns."""
    return (length + TILE_SIZE - 1) // TILE_SIZE


def count_packed_bytes(levels: int, row_count: int, column_count: int) -> int:
    """Return the size of one packed matrix."""
    return count_tiles(row_count) * count_tiles(column_count) * BITS_PER_CODE[levels] // 2 * VECTOR_BYTES


def compute_packed_offsets(levels: Sequence[int], row_count: int, column_count: int) -> list[int]:
    """Return the byte offset of each of `len(levels)` concatenated matrices, followed by their total size."""
    return [0, *accumulate(count_packed_bytes(matrix_levels, row_count, column_count) for matrix_levels in levels)]


def count_full_stages(width: int) -> int:
    """Return ceil(log2(width)), the stages after which every output of a butterfly depends on every input."""
    return (width - 1).bit_length()


def count_local_stages(width: int) -> int:
    """Return the number of stages that stay within the two halves of a butterfly.

    This is log2 of the largest power of two that divides the sizes of both halves.
    """
    half_size_bits = (width // 2) | (width - width // 2)
    stage_count = 0
    while half_size_bits and not (half_size_bits >> stage_count) & 1:
        stage_count += 1
    return stage_count
