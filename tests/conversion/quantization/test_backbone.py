import torch

import tiny
from bmoe_conversion.quantization import backbone
from bmoe_conversion.quantization.params import TrellisParams


@torch.no_grad()
def test_chunks_of_rows_give_the_same_matrix(monkeypatch):
    inputs = torch.randn(100, 32) / torch.arange(1, 33)
    sensitivities = torch.rand(1, tiny.VOCAB_SIZE)
    params = TrellisParams([256], torch.randint(2, 7, (1, 17)), torch.tensor([32]), sensitivities)

    def quantize_head():
        model = tiny.make_source_model()
        hessians = {model.lm_head: inputs.T @ inputs}
        backbone.quantize_group_gptq(model, ["lm_head"], params, hessians, {"lm_head": sensitivities})
        return model.lm_head.dequantize()

    expected = quantize_head()
    monkeypatch.setattr(backbone, "_CHUNK_WEIGHT_COUNT", 48 * 32)
    torch.testing.assert_close(quantize_head(), expected)
