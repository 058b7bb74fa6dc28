"""The options of `bmoe generate`, on a random model."""

import io
import re
import shutil
import subprocess
import sys

import numba
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationMixin

import tiny
from bmoe_cli.main import main
from bmoe_cli.startup import compile_kernels, report_compilation
from bmoe_hf import save_orbits, train_orbits_only
from bmoe_hf.replay.kv_cache import CACHE_ARGUMENT


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generation") / "model"
    tiny.make_butterfly_model(packed=True).save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def generate_calls(monkeypatch):
    """For each call of `generate`: the prompt, the length of the given cache, the options and the new token IDs."""
    calls = []
    generate = GenerationMixin.generate

    def record_call(model, input_ids, **options):
        cache = options.get(CACHE_ARGUMENT)
        cached_length = 0 if cache is None else cache.get_seq_length()
        output = generate(model, input_ids, **options)
        prompt = tiny.make_tokenizer().decode(input_ids[0])
        new_ids = output.sequences[0, input_ids.shape[1] :].tolist()
        calls.append({"prompt": prompt, "cached_length": cached_length, "new_ids": new_ids, "output": output} | options)
        return output

    monkeypatch.setattr(GenerationMixin, "generate", record_call)
    return calls


def run_generate(*arguments):
    return main(["generate", *map(str, arguments), "--max-new-tokens", "6"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--top-p", "0.5", "--top-k", "0"], {"do_sample": True, "top_p": 0.5, "top_k": 0}),
        (["--top-k", "3", "--temperature", "0"], {"do_sample": False, "top_k": None}),
        (["--repetition-penalty", "1.5"], {"do_sample": None, "repetition_penalty": 1.5}),
    ],
)
def test_sampling_options_are_passed_to_generate(options, expected, model_directory, generate_calls):
    assert run_generate(model_directory, "Hi", *options) == 0
    assert {name: generate_calls[0].get(name) for name in expected} == expected


@pytest.mark.parametrize("option", ["--top-p=0", "--top-p=nan", "--top-k=-1", "--top-k=1.5", "--repetition-penalty=0"])
def test_option_out_of_range_is_rejected(option, capsys):
    with pytest.raises(SystemExit):
        run_generate("model", option)
    assert f"{option.partition('=')[0]}: must be" in capsys.readouterr().err


def test_dash_reads_stdin_as_one_prompt_and_speed_is_printed(model_directory, generate_calls, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n"))
    assert run_generate(model_directory, "-", "--system", "S", "--cache-dtype", "int8") == 0
    (call,) = generate_calls
    assert call["prompt"] == "<|system|>S</s><|user|>a\n\nb</s><|assistant|>"
    assert call["output"][CACHE_ARGUMENT].layers[0].keys.dtype == torch.int8
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert re.fullmatch(r"prompt: 10 tokens in [\d.]+ s; response: 6 tokens at [\d.]+ tokens/s", last_line)


def test_chat_reuses_common_prefix_and_keeps_system_message(model_directory, generate_calls, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd?\n/clear\nHi\n"))
    assert run_generate(model_directory, "--system", "S") == 0
    first, second, third = generate_calls
    assert second["cached_length"] >= 8
    assert third["cached_length"] == 7
    assert third["prompt"] == first["prompt"] == "<|system|>S</s><|user|>Hi</s><|assistant|>"
    assert third["new_ids"] == first["new_ids"]


@pytest.mark.parametrize("kind", ["lora", "lora_directory", "orbits"])
def test_adapter_changes_response_as_in_python(kind, model_directory, tmp_path, generate_calls):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    if kind == "orbits":
        train_orbits_only(model)
        model.model.norm.weight.data.normal_()
        save_orbits(model, tmp_path)
    else:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)).eval()
        model.save_pretrained(tmp_path)
    arguments = [tmp_path, "Hi"] if kind == "lora_directory" else [model_directory, "Hi", "--adapter", tmp_path]
    assert run_generate(*arguments, "--raw") == 0
    assert run_generate(model_directory, "Hi", "--raw") == 0
    model.generate(torch.tensor([tiny.make_tokenizer().encode("Hi")]), max_new_tokens=6, return_dict_in_generate=True)
    actual, unadapted, expected = (call["new_ids"] for call in generate_calls)
    assert actual == expected != unadapted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "Hi", "--system", "S", "--raw"], "--system requires a chat template, but --raw disables it"),
        (["model", "-"], "stdin has no text"),
        (["model", "Hi", "--adapter", "model"], "adapter=model must contain either"),
        (["orbits", "Hi"], "does not name its base model; pass that model, and --adapter orbits"),
        (["orbits", "Hi", "--adapter", "orbits"], "orbits is an adapter too"),
        (["lora", "Hi"], "lora is an adapter for ./moved/model, but there is no directory"),
        (["no_tokenizer", "Hi"], "no_tokenizer has no tokenizer files"),
        (["no_vocabulary", "Hi"], "no_vocabulary has no tokenizer files"),
    ],
)
def test_invalid_input_names_its_cause(arguments, message, model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n"))
    for name, excluded in {"model": "none", "no_tokenizer": "tokenizer*", "no_vocabulary": "tokenizer.json"}.items():
        shutil.copytree(model_directory, name, ignore=shutil.ignore_patterns(excluded))
    for path in (tmp_path / "orbits/orbits.safetensors", tmp_path / "lora/adapter_config.json"):
        path.parent.mkdir()
        path.write_text('{"base_model_name_or_path": "./moved/model"}')
    assert run_generate(*arguments) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "sentencepiece" not in error


def test_compilation_is_reported_once(capsys):
    with report_compilation():
        for value in (1, 1.0):
            numba.njit(lambda x: x)(value)
    assert capsys.readouterr().err.count("compiling the CPU kernels") == 1


def test_generate_compiles_nothing_after_compile_kernels(model_directory, tmp_path):
    """A new process also checks that the changes to imports and garbage collection print nothing at exit."""
    compile_kernels()
    backbone = {name: {"bits": 8} for name in ("model.embed_tokens", "lm_head", "model.layers.*.self_attn.q_proj")}
    tiny.make_butterfly_model(packed=True, backbone=backbone, sliding_window=4).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "bmoe_cli", "generate", tmp_path, "Hello", "--max-new-tokens", "2"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert [line.split(":")[0] for line in process.stderr.splitlines()] == ["prompt"]
