import pytest
import torch
import torch.nn.functional as F

from bmoe_kernels.cpu.dtypes import FLOAT_DTYPE_CODES
from bmoe_kernels.cpu.recording import Recorder
from bmoe_kernels.cpu.replay import Program
from bmoe_kernels.cpu.steps import UnrecordableError, get_storage_key
from operands import compute_relative_error

MATRIX = torch.randn(37, 37, generator=torch.Generator().manual_seed(0))
BIAS = torch.linspace(-1, 1, 37)
UNREGISTERED_TENSOR = BIAS + 1
HALF_DTYPES = [dtype for dtype in FLOAT_DTYPE_CODES if dtype != torch.float32]


def record_program(function, x, half_weights=()):
    """Record `function(token, *float32 copies of half_weights)`, where `token` is the first row of `x`."""
    with torch.inference_mode():
        token = x[:1].clone()
        recorder = Recorder([MATRIX, BIAS, *half_weights], [token])
        weights = list(map(recorder.upcast_weight, half_weights))
        with recorder:
            result = function(token, *weights)
        external_keys = list(map(get_storage_key, [recorder.make_dense(result), token]))
        return Program(recorder.steps, recorder.weight_keys, external_keys)


def run_program(program, x, expected):
    """Return the result of `program` on the rows of `x`, which has the shape and dtype of `expected`."""
    actual = torch.empty(expected.shape, dtype=expected.dtype)
    program.run(len(x), (actual.data_ptr(), x.data_ptr()))
    return actual


def multiply_as_complex(x):
    left, right = (torch.view_as_complex(part.clone().unflatten(1, (9, 2))) for part in x[:, :36].chunk(2, dim=1))
    return torch.view_as_real(left * right).flatten(1)


def copy_into_slices(x):
    out = x.new_empty(len(x), 3, 10)
    out[..., :4].copy_(x[:, :12].unflatten(1, (3, 4)))
    out[..., 4:].copy_(x[:, None, 20:26])
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.linear(x, MATRIX, BIAS),
        lambda x: (2 * x + BIAS).div_(x.sigmoid().sum(dim=-1, keepdim=True)),
        lambda x: torch.cat([-x[:, 20:], F.silu(x)[:, :20]], dim=-1),
        lambda x: (30 * x).softmax(dim=-1).topk(5).values,
        lambda x: x.topk(37).values.float().contiguous(),
        lambda x: F.rms_norm(x, (37,), eps=0.1) * x[:, :1],
        lambda x: x[:, :36:2] * x[:, 1::2] - x[:, 19:],
        lambda x: (x.max(dim=-1, keepdim=True).values - x) / x.abs().clamp(min=x[:, :1]),
        lambda x: x.max(dim=-1).values[:, None].tanh(),
        lambda x: x.masked_fill(~((x > 0.5) | (x <= -1)) | (x < BIAS), 3.0),
        lambda x: x.gather(1, torch.cat([(-x).topk(3).indices, x.topk(2).indices], dim=1)),
        lambda x: x.scatter(1, x.topk(3).indices, -2.0),
        lambda x: torch.zeros_like(x).scatter_(1, x.topk(3).indices, 1).bool().float(),
        lambda x: F.layer_norm(x + 3, (37,), MATRIX[0], BIAS, eps=0.1),
        multiply_as_complex,
        copy_into_slices,
    ],
)
@pytest.mark.parametrize("token_count", [1, 300])
def test_replay_matches_pytorch_for_any_token_count(function, token_count):
    x = torch.randn(token_count, 37)
    expected = function(x)
    assert compute_relative_error(run_program(record_program(function, x), x, expected), expected) < 1e-6


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("width", [1, 32], ids=["scalar", "vectorized"])
def test_conversions_match_pytorch_for_every_16_bit_value(dtype, width):
    half_values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, width)
    # The midpoints between neighbors are ties, and the last two are out of float16's range and a NaN of all ones.
    midpoints = half_values.float() / 2 + half_values.roll(1).float() / 2
    extremes = torch.tensor([[0x7F7FFFFF], [-1]], dtype=torch.int32).view(torch.float32).expand(2, width)
    float_values = torch.cat([half_values.float(), midpoints, midpoints * 1.0001, extremes])
    for x, target_dtype in ((half_values, torch.float32), (float_values, dtype)):
        expected = x.to(target_dtype)
        actual = run_program(record_program(lambda token, dtype=target_dtype: token.to(dtype), x), x, expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_16_bit_weights_are_read_in_place(dtype):
    def apply_weights(x, matrix, bias):
        return F.linear(x, matrix[1:], bias[1:]) * bias[:-1]

    x = torch.randn(11, 37)
    weights = [torch.randn(130, 37).to(dtype)[3:], torch.randn(127).to(dtype)]
    program = record_program(apply_weights, x, weights)
    for weight in weights:
        weight.normal_()
    expected = apply_weights(x, *(weight.float() for weight in weights))
    assert compute_relative_error(run_program(program, x, expected), expected) < 1e-6


def test_program_splits_many_tokens_into_chunks(monkeypatch):
    monkeypatch.setattr("bmoe_kernels.cpu.replay.CHUNK_TOKENS", 7)
    x = torch.randn(30, 37)
    expected = (2 * x)[:, :5].bfloat16()
    assert torch.equal(run_program(record_program(lambda x: (2 * x)[:, :5].bfloat16(), x), x, expected), expected)


def test_select_steps_rejects_outputs_that_depend_on_other_tensors():
    with torch.inference_mode():
        x = torch.ones(1, 37)
        with Recorder([MATRIX], [x]) as recorder:
            cached = x + 1
            projected = F.linear(cached, MATRIX)
            assert len(recorder.select_steps(1, [cached], [projected])) == 1
            mixed = projected * x
        for output in (mixed, projected):
            with pytest.raises(UnrecordableError, match="not independent"):
                recorder.select_steps(1, [cached], [output])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(0), "no instruction"),
        (lambda x: x * x[0, 0].item(), "no instruction"),
        (lambda x: x.softmax(0), "SOFTMAX with dim=0 .* last dimension"),
        (lambda x: x.sum(0), r"sum with dim=\[0\] .* last dimension"),
        (lambda x: x + torch.rand(37), "no instruction"),
        (lambda x: x + UNREGISTERED_TENSOR, "not a weight, an input or an intermediate result"),
        (lambda x: BIAS.mul_(2) + x, "modifies a weight"),
        (lambda x: x.clone()[:, ::2].mul_(2), "not contiguous"),
        (lambda x: x.T.topk(1).values, "TOP_K with dim=-1 .* last dimension"),
        (lambda x: x.max(), "max is not over one dimension"),
        (lambda x: x.clamp(-1, 1), "upper bound"),
        (lambda x: x.scatter(1, x.topk(3).indices, x), "tensor as its source"),
        (lambda x: x.long(), "converted to int64"),
        (lambda x: x.double(), "operand of torch.float64"),
    ],
)
def test_recorder_rejects_ops_that_replay_cannot_reproduce(function, reason):
    with pytest.raises(UnrecordableError, match=reason):
        record_program(function, torch.ones(1, 37))
    assert BIAS[-1] == 1
