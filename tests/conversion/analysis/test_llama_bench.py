import pytest

from bmoe_conversion.analysis.benchmark_worker import Workload
from bmoe_conversion.analysis.llama_bench import find_peers, select_runnable_peers

WORKLOAD = Workload(prompt_length=32, new_token_count=8, context_length=101, batch_size=1, thread_count=2)
#: Each prints a rate that identifies its arguments, and fails for any that the real program would reject.
MOCK_PROGRAMS = {
    "upstream": """
        case "$*" in
            --help) echo "-d, --n-depth <n>" ;;
            *fork_type.gguf* | *-rtr* | *-gp*) echo "invalid argument" >&2; exit 1 ;;
            *"-p 0 -n 8 -d 100") echo '[{"avg_ts": 2}]' ;;
            *) echo '[{"avg_ts": 1}]' ;;
        esac
    """,
    "fork": """
        case "$*" in
            --help) echo "-rtr, --run-time-repack <0|1>" ;;
            *" -d "*) echo "invalid argument" >&2; exit 1 ;;
            *"-rtr 1 -p 0 -n 0 -gp 100,8") echo '[{"avg_ts": 4}]' ;;
            *"-rtr 1"*) echo '[{"avg_ts": 3}]' ;;
        esac
    """,
}


@pytest.fixture
def select_peers(tmp_path):
    for name, script in MOCK_PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh{script}")
        (tmp_path / name).chmod(0o755)

    def find_and_select_peers(program_names, file_names):
        for name in file_names:
            (tmp_path / name).touch()
        programs, paths = ([tmp_path / name for name in names] for names in (program_names, file_names))
        return select_runnable_peers(find_peers(programs, paths, batch_size=1), WORKLOAD)

    return find_and_select_peers


def test_each_program_times_the_files_that_it_reads_with_its_own_options(select_peers):
    peers, errors = select_peers(["upstream", "fork"], ["common.gguf", "fork_type.gguf"])
    results = {peer.name: peer.run_round(WORKLOAD) for peer in peers}
    assert {name: (result.prefill_rate, result.decode_rate) for name, result in results.items()} == {
        "llama.cpp common.gguf": (1, 2),
        "ik_llama.cpp common.gguf": (3, 4),
        "ik_llama.cpp fork_type.gguf": (3, 4),
    }
    assert len(errors) == 1


@pytest.mark.parametrize(
    ("program_names", "file_names"),
    [(["upstream"], ["common.gguf", "fork_type.gguf"]), (["upstream", "fork"], ["fork_type.gguf"])],
)
def test_file_or_program_without_any_result_is_an_error(select_peers, program_names, file_names):
    with pytest.raises(RuntimeError, match=r"upstream could not time .*fork_type.gguf: invalid argument"):
        select_peers(program_names, file_names)
