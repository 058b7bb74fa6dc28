"""Each test fails with the name of the Numba internal that `cpu._compat` relies on, if a release changes it."""

import inspect
import pkgutil
import platform
from types import SimpleNamespace

import numba
import pytest
from numba.core.codegen import JITCPUCodegen

from bmoe_kernels.cpu import _compat
from bmoe_kernels.cpu.target import is_aarch64


@pytest.mark.parametrize(
    ("name", "expected_parameters"),
    [
        ("numba.core.caching:FunctionCache._index_key", ["self", "sig", "codegen"]),
        ("numba.core.caching:FunctionCache.load_overload", ["self", "sig", "target_context"]),
        ("numba.core.caching:FunctionCache._load_overload", ["self", "sig", "target_context"]),
        ("numba.core.caching:FunctionCache.save_overload", ["self", "sig", "data"]),
        ("numba.core.caching:FunctionCache._guard_against_spurious_io_errors", ["self"]),
        ("numba.core.codegen:JITCodeLibrary._optimize_final_module", ["self"]),
        ("numba.core.codegen:JITCodeLibrary._finalize_final_module", ["self"]),
        ("numba.core.codegen:JITCodeLibrary.get_pointer_to_function", ["self", "name"]),
        ("numba.core.compiler:Compiler.compile_extra", ["self", "func"]),
        ("numba.core.runtime:rtsys.initialize", ["ctx"]),
        ("numba.core.base:BaseContext.add_linking_libs", ["self", "libs"]),
        ("numba.core.base:BaseContext.call_internal_no_propagate", ["self", "builder", "fndesc", "sig", "args"]),
        ("numba.core.base:BaseContext.compile_internal", ["self", "builder", "impl", "sig", "args"]),
        ("numba.core.types:Dispatcher.get_call_type", ["self", "context", "args", "kws"]),
        ("numba.core.cgutils:_StructProxy._getvalue", ["self"]),
        ("numba.np.arrayobj:populate_array", ["array", "data", "shape", "strides", "itemsize", "meminfo"]),
    ],
)
def test_numba_internal_has_expected_parameters(name, expected_parameters):
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    assert parameters[: len(expected_parameters)] == expected_parameters, f"Numba {numba.__version__} changed {name}"


@pytest.mark.parametrize("option", [*_compat.NO_C_WRAPPER, *_compat.NO_PYTHON_WRAPPER, *_compat.NO_REFERENCE_COUNTING])
def test_numba_has_undocumented_njit_option(option):
    assert hasattr(_compat.cpu_target.options, option), f"Numba {numba.__version__} removed the njit option {option}"


def test_disk_cache_is_keyed_by_source_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def increment(value):
        return value + 1

    def count_cache_hits(source_digest):
        dispatcher = numba.njit(increment)
        _compat.enable_disk_cache(dispatcher, source_digest)
        assert dispatcher(1) == 2
        return len(dispatcher.stats.cache_hits)

    hit_counts = [count_cache_hits(digest) for digest in ("first", "first", "second")]
    assert hit_counts == [0, 1, 0], "Dispatcher._cache or FunctionCache._index_key changed"


def test_target_features_are_an_llvm_feature_string():
    _, _, features = _compat.initialize_target([])
    is_feature_list = all(feature.startswith(("+", "-")) for feature in features.split(",") if feature)
    assert is_feature_list, f"the last element of Codegen.magic_tuple() is no longer the features: {features!r}"


@pytest.mark.parametrize(("configured_features", "expected_features"), [(None, "+{feature}"), ("", "")])
def test_new_target_gets_extra_features_unless_configured(configured_features, expected_features, monkeypatch):
    feature = "dotprod" if is_aarch64(platform.machine()) else "sse2"
    context = SimpleNamespace(codegen=lambda: JITCPUCodegen("test"))
    monkeypatch.setattr(_compat, "cpu_target", SimpleNamespace(target_context=context))
    monkeypatch.setattr(_compat, "get_host_cpu_features", lambda: "")
    monkeypatch.setattr(numba.config, "CPU_NAME", None)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", configured_features)
    _, _, features = _compat.initialize_target([feature])
    assert features == expected_features.format(feature=feature), "Numba no longer reads config.CPU_FEATURES"
    assert configured_features == numba.config.CPU_FEATURES


def test_link_only_function_is_compiled_only_as_part_of_its_caller():
    @numba.njit(**_compat.LINK_ONLY, **_compat.NO_PYTHON_WRAPPER, **_compat.NO_C_WRAPPER)
    def double(value):
        if value < 0:
            raise ValueError("value is negative")
        return 2 * value

    @numba.njit
    def quadruple(value):
        return double(double(value))

    compilations = []
    with _compat.call_before_compiling(lambda: compilations.append(None)):
        assert quadruple(3) == 12
    assert len(compilations) >= 2, "Numba no longer triggers the event numba:compile"
    with pytest.raises(ValueError, match="value is negative"):
        quadruple(-1)
    (overload,) = double.overloads.values()
    assert type(overload.library).__name__ == "_LinkOnlyLibrary", "Compiler.state.library is no longer used"
