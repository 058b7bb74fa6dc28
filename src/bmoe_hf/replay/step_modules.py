"""The roles of a causal LM's submodules in a replayed decoding step."""

from torch import Tensor, nn
from transformers import PreTrainedModel


class StepModules:
    """The submodules of `model`, which is not referenced.

    Attributes:
        embedding: Runs before the program.
        rotary_embedding: Also runs before the program, if the model has one.
        layers: The decoder layers, whose traces the program includes.
        traced_modules: All others, except the submodules of the above.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.embedding = model.get_input_embeddings()
        self.rotary_embedding: nn.Module | None = None
        self.layers: list[nn.Module] = []
        self.traced_modules: list[nn.Module] = []
        self._classify_children(model)

    def _classify_children(self, module: nn.Module) -> None:
        for child in module.children():
            if "_trace_cache" in vars(child):
                self.layers.append(child)
            elif self.rotary_embedding is None and type(child).__name__.endswith("RotaryEmbedding"):
                self.rotary_embedding = child
            elif child is not self.embedding:
                self.traced_modules.append(child)
                self._classify_children(child)

    def embed_inputs(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, object]:
        """Return the contiguous embeddings of `input_ids`, and the layers' `position_embeddings`."""
        embeddings = self.embedding(input_ids).contiguous()
        if self.rotary_embedding is None:
            return embeddings, None
        # A rotary embedding reads only the dtype and the device of its first argument.
        return embeddings, self.rotary_embedding(embeddings, position_ids)
