import io
import json
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from bmoe_cli.arguments import build_parser
from bmoe_cli.main import main
from bmoe_conversion.allocation.layer_plan import EXPERT_RATES
from bmoe_conversion.allocation.targets import DEFAULT_BITS

#: Reads "PREFILL_RATE DECODE_RATE" from the model file, and prints the requested rate as llama-bench does.
MOCK_LLAMA_BENCH = """#!{python}
import sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
prefill_rate, decode_rate = open(options["-m"]).read().split()
print('[{{"avg_ts": %s}}]' % (decode_rate if options["-p"] == "0" else prefill_rate))
"""

#: Creates the file MARKER_PATH when it is instantiated.
CUSTOM_TOKENIZER = """
import os, pathlib, transformers

class CustomTokenizer(transformers.PreTrainedTokenizer):
    vocab_size = 128

    def __init__(self, **options):
        pathlib.Path(os.environ["MARKER_PATH"]).touch()
        super().__init__(**options)

    def get_vocab(self):
        return {chr(token_id): token_id for token_id in range(128)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token) % 128

    def _convert_id_to_token(self, token_id):
        return chr(token_id % 128)
"""


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    status: int
    stdout: str
    stderr: str


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with `source`, `text.txt` and the converted `model`."""
    directory = tmp_path_factory.mktemp("commands")
    tiny.save_source(directory / "source")
    text_path = directory / "text.txt"
    text_path.write_text(" ".join(map(str, range(1000))))
    assert main(["convert", str(directory / "source"), str(directory / "model"), "--data", str(text_path)]) == 0
    return directory


@pytest.fixture
def run_bmoe(data_directory, capsys, monkeypatch):
    """A function that runs `bmoe` in this process, with `data_directory` as the working directory."""

    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return CommandResult(status=status, stdout=captured.out, stderr=captured.err)

    monkeypatch.chdir(data_directory)
    return run_command


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def generate_response(model, tokenizer, input_ids, max_new_tokens):
    sequences = model.generate(input_ids, max_new_tokens=max_new_tokens)
    return tokenizer.decode(sequences[0, input_ids.shape[1] :], skip_special_tokens=True)


def test_convert_prints_progress_then_size_and_perplexity(run_bmoe, tmp_path):
    result = run_bmoe("convert", "source", tmp_path / "out", "--data", "text.txt", "--planes", "3")
    assert result.status == 0
    assert "Converting: 100%" in result.stderr
    assert "left" in result.stderr
    # stderr is not a terminal, so it has no control characters or blank lines.
    assert all(line and line.isprintable() for line in result.stderr[:-1].split("\n"))
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["Wrote", "before", "Size", "Held-out", "KL"]


def test_convert_with_quiet_and_json_prints_only_json(run_bmoe, tmp_path):
    result = run_bmoe("convert", "source", tmp_path / "out", "--data", "text.txt", "--quiet", "--json")
    assert json.loads(result.stdout)["out"] == str(tmp_path / "out")
    assert result.stderr == ""


def test_convert_prints_time_estimate_and_notes_unused_budget(run_bmoe, tmp_path):
    result = run_bmoe("convert", "source", tmp_path / "out", "--data", "text.txt", "--size", "1GB")
    assert result.status == 0
    stderr_lines = result.stderr.splitlines()
    assert "This takes about" in stderr_lines[0]
    assert "highest fidelity" in stderr_lines[-1]


def test_convert_removes_partial_output_on_sigterm(data_directory, tmp_path):
    arguments = ["convert", data_directory / "source", tmp_path / "out", "--calibration-tokens", "1000000"]
    with subprocess.Popen([sys.executable, "-m", "bmoe_cli", *arguments], stderr=subprocess.PIPE) as process:
        process.stderr.read(1)  # blocks until the conversion has started
        process.send_signal(signal.SIGTERM)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("options", "expected_prompt"), [((), "<|user|>Hi</s><|assistant|>"), (("--raw",), "Hi")])
def test_generate_prints_only_response(run_bmoe, options, expected_prompt):
    tokenizer = tiny.make_tokenizer()
    model = AutoModelForCausalLM.from_pretrained("model")
    expected = generate_response(model, tokenizer, torch.tensor([tokenizer.encode(expected_prompt)]), max_new_tokens=12)
    result = run_bmoe("generate", "model", "Hi", "--max-new-tokens", "12", *options)
    assert result.status == 0
    assert result.stdout == f"{expected}\n"


def test_generate_seed_makes_sampling_reproducible(run_bmoe):
    def sample_response(seed):
        return run_bmoe("generate", "model", "Hi", "--temperature", "1", "--seed", seed).stdout

    response = sample_response(seed=1)
    assert sample_response(seed=1) == response
    assert sample_response(seed=2) != response


def test_chat_keeps_history_until_clear_command(run_bmoe, monkeypatch):
    tokenizer = tiny.make_tokenizer()
    model = AutoModelForCausalLM.from_pretrained("model")
    messages = []
    responses = []
    for question in ("Hi", "And?"):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        responses.append(generate_response(model, tokenizer, inputs["input_ids"], max_new_tokens=3))
        messages.append({"role": "assistant", "content": responses[-1]})
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\r\n\nAnd?\n/clear\nHi"))
    expected_stdout = "\n".join([*responses, responses[0], ""])
    result = run_bmoe("generate", "model", "--max-new-tokens", "3")
    assert result.status == 0
    assert result.stdout == expected_stdout


def test_eval_against_reports_reference_perplexity_and_kl_divergence(run_bmoe):
    source_scores = json.loads(run_bmoe("eval", "source", "--data", "text.txt", "--json").stdout)
    command = ["eval", "model", "--data", "text.txt", "--against", "source"]
    scores = json.loads(run_bmoe(*command, "--json").stdout)
    assert scores["reference_perplexity"] == source_scores["perplexity"]
    assert scores["perplexity"] != source_scores["perplexity"]
    assert f"{scores['kl_divergence']:.4f}" in run_bmoe(*command).stdout


@pytest.mark.parametrize("is_reference", [False, True])
def test_eval_fails_on_non_finite_perplexity(run_bmoe, tmp_path, is_reference):
    shutil.copytree("source", tmp_path, dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained("source")
    model.lm_head.weight.data.mul_(1e30)  # the weights are finite, so only the result can be rejected
    model.save_pretrained(tmp_path)
    model_arguments = ["model", "--against", tmp_path] if is_reference else [tmp_path]
    result = run_bmoe("eval", *model_arguments, "--data", "text.txt", "--windows", "1", "--json", "--quiet")
    assert result.status == 1
    assert result.stdout == ""
    assert f"perplexity=inf for {tmp_path}" in result.stderr


def test_inspect_lists_components(run_bmoe):
    result = run_bmoe("inspect", "model")
    assert result.status == 0
    assert "8 experts on 8 substrates" in result.stdout
    assert "experts: trits" in result.stdout
    rates = re.search(r"^Expert weights by bits in memory: (.*)", result.stdout, re.MULTILINE)[1]
    assert sum(map(float, re.findall(r"([\d.]+)% (?:pruned|at [1-5])", rates))) == pytest.approx(100, abs=0.3)


def test_pack_with_size_prints_progress_cost_and_notes(run_bmoe, tmp_path):
    result = run_bmoe("pack", "model", tmp_path / "out", "--size", "1GB", "--effort", "0", "--data", "text.txt")
    assert result.status == 0
    first_words = [line.split()[0] for line in result.stdout.splitlines()]
    assert first_words == ["Wrote", "before", "Size", "Perplexity", "KL", "Top-1"]
    assert "Converting: 100%" in result.stderr
    assert "Distilling:" not in result.stderr
    assert "highest fidelity" in result.stderr.splitlines()[-1]


def test_bench_compares_with_fastest_peer_for_each_task(run_bmoe, tmp_path):
    executable = tmp_path / "llama-bench"
    executable.write_text(MOCK_LLAMA_BENCH.format(python=sys.executable))
    executable.chmod(0o755)
    (tmp_path / "a.gguf").write_text("400 20")
    (tmp_path / "b.gguf").write_text("100 50")
    peer_arguments = ["--llama-bench", executable, "--gguf", tmp_path / "a.gguf", tmp_path / "b.gguf"]
    result = run_bmoe("bench", "model", *peer_arguments, "--prompt", "32", "--new", "8", "--rounds", "1", "--json")
    assert result.status == 0
    benchmark = json.loads(result.stdout)
    speed = benchmark["model"]
    assert [peer["first_token_seconds"] for peer in benchmark["peers"]] == [32 / 400, 32 / 100]
    assert benchmark["prefill_ratio"] == speed["prefill"] / 400
    assert benchmark["decode_ratio"] == speed["decode"] / 50
    assert 0 < speed["load_seconds"] < speed["start_seconds"]
    assert speed["peak_bytes"] > 1e8
    assert all(benchmark[name] > 0 for name in ("prefill_share", "decode_share", "experts_share"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("convert", "./no/where", "new"), "there is no directory ./no/where"),
        (("convert", "source", "model"), "model is not empty"),
        (("convert", "source", "new", "--data", "missing.txt"), "cannot read missing.txt"),
        (("generate", "text.txt", "Hi"), "is a file"),
        (("generate", "model", "x" * 2000), "fewer than 1024"),
        (("generate", "model", "", "--raw"), "the prompt is empty"),
        (("bench", "model", "--prompt", "2000"), "fewer than 1024"),
        (("bench", "model", "--llama-bench", "x"), "pass one or more with --gguf"),
        (("bench", "model", "--llama-bench", "./none", "--gguf", "text.txt"), "there is no program ./none"),
        (("pack", "model", "new", "--size", "1kB"), "size='1kB' is too low: the smallest model of model takes"),
        (("inspect", "source"), "not a converted one"),
        (("inspect", "model", "--data", "text.txt"), "requires --report"),
    ],
)
def test_invalid_input_prints_one_error_and_modifies_no_file(run_bmoe, data_directory, arguments, message):
    modification_times = get_modification_times(data_directory)
    result = run_bmoe(*arguments)
    assert result.status == 1
    assert result.stdout == ""
    assert result.stderr.startswith("bmoe: error: ")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert get_modification_times(data_directory) == modification_times


def test_convert_options_match_the_defaults_and_limits_of_the_converter(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["convert", "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert f"The default is {DEFAULT_BITS} bits" in help_text
    assert f"--planes {{{','.join(map(str, EXPERT_RATES))}}}" in help_text


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "bmoe_cli", "convert", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "examples:" in process.stdout
    assert "torch" not in process.stderr


def test_custom_tokenizer_code_requires_trust_remote_code(run_bmoe, tmp_path, monkeypatch):
    source_directory = tmp_path / "source"
    model_directory = tmp_path / "model"
    marker_path = tmp_path / "marker"
    monkeypatch.setenv("MARKER_PATH", str(marker_path))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree("source", source_directory, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    (source_directory / "custom.py").write_text(CUSTOM_TOKENIZER)
    tokenizer_config = {
        "tokenizer_class": "CustomTokenizer",
        "auto_map": {"AutoTokenizer": ["custom.CustomTokenizer", None]},
    }
    (source_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    for command in (
        ("convert", source_directory, model_directory, "--data", "text.txt", "--effort", "0"),
        ("generate", model_directory, "Hi", "--max-new-tokens", "2"),
        ("eval", model_directory, "--data", "text.txt", "--against", source_directory, "--windows", "1"),
        ("inspect", model_directory, "--data", "text.txt", "--report", tmp_path / "report.html"),
        ("pack", model_directory, tmp_path / "packed"),
        ("export", model_directory, tmp_path / "exported"),
    ):
        result = run_bmoe(*command)
        assert result.status == 1
        assert "--trust-remote-code" in result.stderr
        assert not marker_path.exists()
        assert run_bmoe(*command, "--trust-remote-code").status == 0
        assert marker_path.exists()
        marker_path.unlink()
