"""Butterfly-orbit mixture-of-experts models. Importing this package registers them with Transformers' Auto classes."""

from pathlib import Path

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from bmoe_hf._compat.runtime import register_causal_lm_name
from bmoe_hf.adapters import load_orbits, save_orbits, train_orbits_only
from bmoe_hf.attention import register_kernel_attention
from bmoe_hf.configuration_butterfly_moe import ButterflyMoeConfig
from bmoe_hf.modeling_butterfly_moe import ButterflyMoeForCausalLM, ButterflyMoeModel, PackReport
from bmoe_hf.modules.butterfly import Butterfly
from bmoe_hf.modules.experts import OrbitExperts
from bmoe_hf.routing.gate import Gate, RoutingResult, TernaryGate, TernaryGateRouter, load_balance
from bmoe_kernels import Activation

AutoConfig.register(ButterflyMoeConfig.model_type, ButterflyMoeConfig)
AutoModel.register(ButterflyMoeConfig, ButterflyMoeModel)
AutoModelForCausalLM.register(ButterflyMoeConfig, ButterflyMoeForCausalLM)
register_causal_lm_name(ButterflyMoeConfig.model_type, ButterflyMoeForCausalLM)
register_kernel_attention()

#: The path to pass to `evaluate.load` for a perplexity metric that works offline.
PERPLEXITY_METRIC = str(Path(__file__).with_name("perplexity"))

__all__ = [
    "PERPLEXITY_METRIC",
    "Activation",
    "Butterfly",
    "ButterflyMoeConfig",
    "ButterflyMoeForCausalLM",
    "ButterflyMoeModel",
    "Gate",
    "OrbitExperts",
    "PackReport",
    "RoutingResult",
    "TernaryGate",
    "TernaryGateRouter",
    "load_balance",
    "load_orbits",
    "save_orbits",
    "train_orbits_only",
]
