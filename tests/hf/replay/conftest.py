import pytest

from bmoe_kernels.cpu.replay import Program, Replay


@pytest.fixture
def replay_calls(monkeypatch):
    """For each replayed layer in order: "prefill" or "decode" if its program included attention, or else "fallback"."""
    names = []
    run_with_cache = Program.run_with_cache
    run_with_attention = Replay.run_with_attention

    def record_kernel_call(program, token_count, addresses, cache):
        names.extend(["decode" if token_count == len(cache.sequences) else "prefill"] * len(cache.layouts))
        return run_with_cache(program, token_count, addresses, cache)

    def record_fallback(*args):
        earlier_names = names.copy()
        run_with_attention(*args)
        names[:] = [*earlier_names, "fallback"]  # The attention function may have run a program of its own.

    monkeypatch.setattr(Program, "run_with_cache", record_kernel_call)
    monkeypatch.setattr(Replay, "run_with_attention", record_fallback)
    return names
