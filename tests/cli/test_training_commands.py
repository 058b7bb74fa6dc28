import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer

import tiny
from bmoe_cli.main import main
from bmoe_conversion import evaluate

TINY_CONFIG = """
[model]
vocab_size = 300
hidden_size = 32
intermediate_size = 32
num_hidden_layers = 1
num_local_experts = 4

[training]
warmup_steps = 0
save_steps = 3
"""


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(f"{n % 7} and {n % 5} make {n % 7 + n % 5}. " for n in range(300)))
    (tmp_path / "tiny.toml").write_text(TINY_CONFIG)


def run_pretrain(out, *options):
    return main(["pretrain", out, "--data", "text.txt", "--config", "tiny.toml", "--length=16", "--steps=8", *options])


def save_base_model(**options):
    tiny.make_butterfly_model(packed=True, **options).save_pretrained("base")
    tiny.make_tokenizer().save_pretrained("base")


def run_finetune(out, *options):
    return main(["finetune", "base", out, "--data", "text.txt", "--steps=2", "--length=128", *options])


def interrupt_step(monkeypatch, step_index):
    training_step = Trainer.training_step

    def run_step(trainer, *args, **kwargs):
        if trainer.state.global_step == step_index:
            raise KeyboardInterrupt
        return training_step(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", run_step)


@pytest.mark.parametrize(("method", "learning_rate"), [("lora", "0.03"), ("scales", "0.005")])
def test_finetune_trains_assistant_turns_and_generate_runs_the_result(method, learning_rate, tmp_path, capsys):
    save_base_model()
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ok"}]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * 30)
    options = ["--data", "chats.jsonl", "--method", method, "--learning-rate", learning_rate, "--json"]
    assert main(["finetune", "base", "tuned", *options]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert result["steps"] == 28
    assert result["loss"] < result["loss_before"] / 2
    assert "28/28 steps" in output.err
    assert main(["generate", "tuned", "Hi"]) == 0
    assert capsys.readouterr().out == "ok\n"


def test_finetune_with_orbits_saves_trained_butterflies_for_each_expert():
    save_base_model(rotations="none")
    assert run_finetune("tuned", "--method=orbits") == 0
    angles = [tensor for key, tensor in load_file("tuned/model.safetensors").items() if key.endswith(".angle_bias")]
    assert [len(tensor) for tensor in angles] == [4] * 10


def test_default_lora_resumes_exactly_and_other_commands_take_its_directory(tmp_path, monkeypatch, capsys):
    save_base_model(num_substrates=4)
    (tmp_path / "lora.toml").write_text("[training]\nsave_steps = 1\nwarmup_steps = 0\nlearning_rate = 0.01")
    assert run_finetune("uninterrupted", "--config=lora.toml") == 0
    with monkeypatch.context() as patch:
        interrupt_step(patch, 1)
        assert run_finetune("tuned", "--config=lora.toml") == 130
    assert run_finetune("tuned", "--config=lora.toml") == 0
    assert "Resuming from checkpoint-1" in capsys.readouterr().err
    adapter = load_file("tuned/adapter_model.safetensors")
    torch.testing.assert_close(adapter, load_file("uninterrupted/adapter_model.safetensors"), rtol=0, atol=0)
    assert [bool(tensor.any()) for key, tensor in adapter.items() if "lora_B" in key] == [True] * 12

    monkeypatch.chdir("tuned")
    assert AutoModelForCausalLM.from_pretrained(".").active_adapters() == ["default"]
    assert main(["pack", ".", "../merged"]) == 0
    scores = {name: evaluate(name, "../text.txt", "../merged", windows=1, length=64) for name in (".", "../base")}
    assert scores["."].kl_divergence < scores["../base"].kl_divergence / 10
    assert main(["inspect", "."]) == 1
    assert "is an adapter, not a whole model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("unpack_layers = [0]", "which method 'lora' freezes"),
        ("method = 'full'", "method must be one of lora, orbits, scales, got 'full'"),
        ("lora_rank = 0", "lora_rank must be an integer of at least 1"),
    ],
)
def test_invalid_method_settings_are_rejected(config, message, tmp_path, capsys):
    (tmp_path / "method.toml").write_text(config)
    assert run_finetune("tuned", "--config=method.toml") == 1
    assert message in capsys.readouterr().err


def test_pretrain_resumes_exactly_and_only_the_same_run(tmp_path, monkeypatch, capsys):
    assert run_pretrain("uninterrupted") == 0
    assert "Held-out loss" in capsys.readouterr().out
    with monkeypatch.context() as patch:
        interrupt_step(patch, 4)
        assert run_pretrain("resumed") == 130
    incomplete_checkpoint = tmp_path / "resumed/.bmoe-training/checkpoint-6"
    incomplete_checkpoint.mkdir()
    (incomplete_checkpoint / "trainer_state.json").write_text('{"global_')
    assert run_pretrain("resumed", "--seed=1") == 1
    assert "another model, data or settings" in capsys.readouterr().err
    assert run_pretrain("resumed") == 0
    assert "Resuming from checkpoint-3" in capsys.readouterr().err
    expected = load_file("uninterrupted/model.safetensors")
    torch.testing.assert_close(load_file("resumed/model.safetensors"), expected, rtol=0, atol=0)
    assert not (tmp_path / "resumed/.bmoe-training").exists()
    assert main(["generate", "resumed", "1 and", "--max-new-tokens=2"]) == 0
    assert run_pretrain("resumed") == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "option", "message"),
    [
        ("[training.rates]\nscales = 1", "--quiet", "[training] has the unknown keys ['rates']"),
        ("[dta]", "--quiet", "unknown keys ['dta']"),
        ("data = 3", "--quiet", "data in the config must be a dict"),
        ("[", "--quiet", "config=tiny.toml is not a TOML file"),
        ("", "--learning-rate=nan", "learning_rate must be"),
        ("", "--length=1", "length must be an integer of at least 2"),
        ("", "--length=5000", "fewer than length=5000 tokens"),
    ],
)
def test_invalid_input_is_reported_before_anything_is_written(config, option, message, tmp_path, capsys):
    (tmp_path / "tiny.toml").write_text(config)
    assert run_pretrain("out", option) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
