"""The internals of `transformers serve` that `bmoe serve` configures. They are those of Transformers 5.27."""

from typing import Any

from transformers import ContinuousBatchingConfig
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import get_response_template

from bmoe_conversion.checkpoint.adapters import locate_model
from bmoe_hf._compat.paged_cache import enable_bfloat16_paged_cache


class PluginModelLoader(ModelLoader):
    """The server pickles its loader for the model's process, which thereby imports `bmoe_hf` without remote code."""

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        enable_bfloat16_paged_cache()
        return super().load_model_and_processor(*args, **kwargs)

    def _load_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        location = locate_model(model_id)
        model = super()._load_model(str(location.model), *args, **kwargs)
        location.apply_adapter(model)
        return model

    def load_config(self, model_id: str) -> Any:
        return super().load_config(str(locate_model(model_id).model))

    def load_processor(self, model_id: str) -> Any:
        # The server selects a parser of tool calls by `model_type`, so it needs that of the source.
        processor: Any = super().load_processor(str(locate_model(model_id).find_tokenizer_source()))
        config, _ = self.load_config(model_id)
        processor.response_template = get_response_template(processor, config.get_text_config())
        return processor


class PluginServer(Serve):
    """Constructing it serves `model` on the CPU until the process is interrupted.

    Args:
        model: A directory or a Hub repository ID.
        batching_config: None to answer one request at a time.
        options: Those of `transformers serve`.
    """

    def __init__(self, model: str, batching_config: ContinuousBatchingConfig | None, **options: Any) -> None:
        self._batching_config = batching_config
        super().__init__(model, continuous_batching=batching_config is not None, device="cpu", **options)

    def run(self, *args: Any, **kwargs: Any) -> None:
        self.loader = PluginModelLoader(device="cpu", continuous_batching=self._batching_config is not None)
        self.generation_state.cb_config = self._batching_config
        super().run(*args, **kwargs)
