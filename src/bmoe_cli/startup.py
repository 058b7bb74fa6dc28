"""Shortening the time before a command runs, and reporting the compilation of the CPU kernels."""

import atexit
import functools
import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

#: Transformers imports these with any model, for losses and decoding strategies that are rarely used.
_DEFERRED_MODULES = ("scipy.optimize", "sklearn.metrics")
#: Allocations between garbage collections. With Python's default, they take 5% of the time to compile the kernels.
_COLLECTION_THRESHOLD = 50_000


def _is_deferred_import(importer: str | None, name: str, imported_names: object) -> bool:
    return name in _DEFERRED_MODULES and (importer or "").startswith("transformers.")


@contextmanager
def accelerate_imports() -> Iterator[None]:
    """Import PyTorch and Transformers faster within the block, unless they are already imported.

    The garbage collector would traverse their objects repeatedly, so it is paused, and they are then frozen.
    """
    if "torch" in sys.modules or not gc.isenabled() or sys.get_lazy_imports() != "normal":
        yield
        return
    gc.disable()
    sys.set_lazy_imports_filter(_is_deferred_import)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)
        gc.freeze()
        gc.enable()
        gc.set_threshold(_COLLECTION_THRESHOLD)
        atexit.register(gc.unfreeze)  # Triton's bindings would report frozen objects as leaks.


def _import_cpu_backend() -> ModuleType | None:
    try:
        return importlib.import_module("bmoe_kernels.cpu")
    except ImportError:  # The backend selection warns of this.
        return None


def report_compilation() -> AbstractContextManager[object]:
    """Within the block, print one line to stderr if a CPU kernel is not in the cache."""

    @functools.cache
    def print_notice() -> None:
        print("bmoe: compiling the CPU kernels; this takes about a minute, and is cached", file=sys.stderr)

    backend = _import_cpu_backend()
    return nullcontext() if backend is None else backend.call_before_compiling(print_notice)


def compile_kernels(*, quiet: bool = False) -> None:
    """Compile the CPU kernels that generating text needs, unless they are cached."""
    backend = _import_cpu_backend()
    if backend is not None:
        with nullcontext() if quiet else report_compilation():
            backend.compile_inference_kernels()
