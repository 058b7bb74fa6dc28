"""The CPU backend's uses of Numba's internals: `numba.core`, `numba.np` and private options and attributes.

Intrinsics also use `cgutils` and `context.make_array`, which belong to Numba's documented low-level extension API.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config, event
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.codegen import Codegen, JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.np.arrayobj import populate_array

__all__ = [
    "LINK_ONLY",
    "NO_C_WRAPPER",
    "NO_PYTHON_WRAPPER",
    "NO_REFERENCE_COUNTING",
    "BaseContext",
    "Dispatcher",
    "Signature",
    "TypingContext",
    "call_before_compiling",
    "cgutils",
    "emit_array_view",
    "emit_kernel_call",
    "emit_python_function_call",
    "enable_disk_cache",
    "ignore_literals",
    "initialize_target",
    "resolve_kernel_signature",
]

# Undocumented options of `numba.njit`.
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
NO_REFERENCE_COUNTING = {"_nrt": False}


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM IR that becomes machine code only as a part of its callers.

    Numba's own library optimizes and compiles a function with all of its callees, and so again at each level of calls.
    """

    def _optimize_functions(self, module: Any) -> None:
        # The base class also builds a pass manager for each declaration.
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0  # as for any function without a Python wrapper

    @property
    def codegen(self) -> SimpleNamespace:
        # Numba would write the address of the function's Python environment to the machine code.
        return SimpleNamespace(set_env=lambda name, environment: None)


class _LinkOnlyCompiler(Compiler):
    def compile_extra(self, func: Callable[..., object]) -> CompileResult:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


#: The option of `numba.njit` for a function that only other compiled functions call.
LINK_ONLY: dict[str, Any] = {"pipeline_class": _LinkOnlyCompiler}


def ignore_literals(dispatcher: Dispatcher) -> Dispatcher:
    """Make `dispatcher` compile once for each type of an argument, and not also for each constant that is passed.

    Numba's type inference sees even a loop variable as a constant at first, which compiles an overload that is unused.
    """
    get_call_template = dispatcher.get_call_template

    def get_generic_template(arguments: Sequence[types.Type], keywords: dict[str, types.Type]) -> Any:
        generic_keywords = {name: types.unliteral(value) for name, value in keywords.items()}
        return get_call_template(tuple(map(types.unliteral, arguments)), generic_keywords)

    dispatcher.get_call_template = get_generic_template
    return dispatcher


class _CompilationListener(event.Listener):
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def on_start(self, compilation: event.Event) -> None:
        self._callback()

    def on_end(self, compilation: event.Event) -> None:
        pass


def call_before_compiling(callback: Callable[[], object]) -> AbstractContextManager[object]:
    """Within the block, call `callback` whenever Numba compiles a function. Loading one from the cache does not."""
    return event.install_listener("numba:compile", _CompilationListener(callback))


class _DigestKeyedCache(FunctionCache):
    """A disk cache whose keys include a digest. Numba's own is invalidated only by the function's source file."""

    def __init__(self, function: Callable[..., object], source_digest: str) -> None:
        super().__init__(function)
        self._source_digest = source_digest

    def _index_key(self, signature: Signature, codegen: Codegen) -> tuple[object, ...]:
        return (*super()._index_key(signature, codegen), self._source_digest)

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        # The base class first initializes the whole compiler, which is slow. Cached code needs only the runtime.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        with suppress(OSError):  # such as a full disk
            super().save_overload(signature, result)


def enable_disk_cache(dispatcher: Dispatcher, source_digest: str) -> None:
    """Cache the machine code of `dispatcher` on disk, valid for as long as `source_digest` is the same.

    Numba tries the package's directory and then the user's cache directory. If neither is writable, nothing is cached.
    """
    with suppress(RuntimeError):
        dispatcher._cache = _DigestKeyedCache(dispatcher.py_func, source_digest)


def initialize_target(extra_features: Sequence[str]) -> tuple[str, str, str]:
    """Create Numba's CPU target, and return its LLVM triple, CPU name and feature string, such as "+avx2,-avx512f".

    `extra_features` are added to those that LLVM finds on the host, unless the target already exists, or
    NUMBA_CPU_NAME or NUMBA_CPU_FEATURES is set.
    """
    with global_compiler_lock:
        configured_features = config.CPU_FEATURES
        if extra_features and configured_features is None and config.CPU_NAME is None:
            features = [get_host_cpu_features(), *(f"+{feature}" for feature in extra_features)]
            config.CPU_FEATURES = ",".join(filter(None, features))
        try:
            return cpu_target.target_context.codegen().magic_tuple()
        finally:
            config.CPU_FEATURES = configured_features


def emit_array_view(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, address: ir.Value, shape: Sequence[ir.Value]
) -> ir.Value:
    """Emit a C-contiguous array of `shape` at `address`, an int64. The array does not own its memory."""
    array = context.make_array(array_type)(context, builder)
    item_size = ir.IntType(64)(array_type.dtype.bitwidth // 8)
    strides = [item_size]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
    return array._getvalue()


def resolve_kernel_signature(
    typing_context: TypingContext, kernel: types.Dispatcher, argument_types: tuple[types.Type, ...]
) -> Signature:
    """Compile `kernel` for `argument_types`, and return the signature of that overload."""
    return kernel.get_call_type(typing_context, argument_types, {})


def emit_kernel_call(
    context: BaseContext,
    builder: ir.IRBuilder,
    kernel: types.Dispatcher,
    signature: Signature,
    arguments: Sequence[ir.Value],
) -> None:
    """Emit a call to the overload that `resolve_kernel_signature` compiled. An exception that it raises is ignored."""
    overload = kernel.dispatcher.overloads[signature.args]
    context.add_linking_libs([overload.library])
    context.call_internal_no_propagate(builder, overload.fndesc, signature, arguments)


def emit_python_function_call(
    context: BaseContext,
    builder: ir.IRBuilder,
    function: Callable[..., object],
    signature: Signature,
    arguments: Sequence[ir.Value],
) -> None:
    """Compile the undecorated `function` for `signature`, and emit a call to it."""
    context.compile_internal(builder, function, signature, arguments)
