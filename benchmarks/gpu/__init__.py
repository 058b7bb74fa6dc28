"""The GPU benchmark, which needs only torch, triton and transformers, and the whole-model check."""
