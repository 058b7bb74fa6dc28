import json
import re
import tomllib
from argparse import Namespace

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import piqa
import tiny
from ablate import run_ablation
from bmoe_conversion import convert
from command_line import CONFIG_DIRECTORY
from finetune import finetune_model
from paper import run_paper_study
from paper_defaults import compare_defaults
from paper_study import memory, variants
from paper_study.expert_statistics import measure_expert_statistics
from pretrain import pretrain_model
from sizes import compare_sizes

TINY_MODEL = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}


def load_config(name):
    return tomllib.loads((CONFIG_DIRECTORY / f"{name}.toml").read_text())


def load_tiny_config(name, max_steps=12):
    """Load a config from `recipes/configs`, and reduce its model size and training length."""
    config = load_config(name)
    config["data"]["length"] = 16
    config["training"] |= {"max_steps": max_steps, "warmup_steps": 0, "learning_rate": 0.01, "save_steps": 8}
    if "model" in config:
        config["model"] |= TINY_MODEL
    return config


def read_printed_perplexities(capsys):
    """Return the perplexities before training, after training, and after packing."""
    return [float(value) for value in re.findall(r"  (\d+\.\d{3})$", capsys.readouterr().out, re.MULTILINE)]


def get_result_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.json")}


@pytest.fixture
def options(tmp_path):
    """The parsed options that all recipes share, with a text file as `--data`."""
    text_path = tmp_path / "text.txt"
    text_path.write_text("".join(f"{n % 7} and {n % 5} make {n % 7 + n % 5}. " for n in range(1500)))
    return Namespace(out=tmp_path / "out", data=[str(text_path)], column=[], resume=False)


def test_finetune_lowers_perplexity_and_packing_preserves_it(options, tmp_path, capsys):
    tiny.save_source(tmp_path / "source")
    options.model = convert(tmp_path / "source", tmp_path / "model", data=options.data, planes=2).out
    finetune_model(options, load_tiny_config("finetune") | {"unpack_layers": [1]})
    initial, trained, packed = read_printed_perplexities(capsys)
    assert trained < 0.9 * initial
    assert packed == pytest.approx(trained, rel=0.01)


def test_pretrain_lowers_perplexity_and_checks_output_directory(options, capsys):
    config = load_tiny_config("pretrain")
    pretrain_model(options, config)
    initial, _, packed = read_printed_perplexities(capsys)
    assert packed < initial / 2
    saved_config = AutoModelForCausalLM.from_pretrained(options.out / "model").config
    assert saved_config.packed
    assert saved_config.num_planes == 2
    assert saved_config.initializer_range == pytest.approx(0.5 / TINY_MODEL["hidden_size"] ** 0.5)
    with pytest.raises(FileExistsError, match="not empty"):
        pretrain_model(options, config)
    options.resume = True
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        pretrain_model(options, config)


@pytest.mark.parametrize(
    ("config_name", "orbit_variant", "dense_variant"),
    [
        ("paper-cpu", variants.ORBITS, variants.DENSE_SAME_BYTES),
        ("paper-defaults", variants.DEFAULTS, variants.DENSE_DEFAULT_BYTES),
    ],
)
def test_dense_baseline_matches_orbit_model_bytes_and_initialization(config_name, orbit_variant, dense_variant):
    config = load_tiny_config(config_name)
    orbit_model = variants.build_model(orbit_variant, 128, config)
    orbit_model.pack()
    dense_model = variants.build_model(dense_variant, 128, config)
    assert dense_model.config.initializer_range == orbit_model.config.initializer_range
    assert 1 <= variants.count_feed_forward_bytes(dense_model) / variants.count_feed_forward_bytes(orbit_model) < 1.01


def test_expert_diversity_requires_rotations():
    input_ids = tiny.make_token_ids()
    unrotated_statistics = measure_expert_statistics(tiny.make_butterfly_model(rotations="none"), input_ids)
    assert unrotated_statistics["diversity"] == pytest.approx(0, abs=1e-5)
    assert unrotated_statistics["active experts"] == 2
    rotated_statistics = measure_expert_statistics(tiny.make_butterfly_model(angle_init_std=2.0), input_ids)
    assert rotated_statistics["diversity"] > 0.9


def test_measure_capacities_reports_measured_expert_count(monkeypatch):
    measured_peaks = {}

    def measure_peak_bytes(memory_config, expert_form, expert_count):
        measured_peaks[expert_count] = 300e6 + 1e4 * expert_count + 0.01 * expert_count**2
        return measured_peaks[expert_count]

    monkeypatch.setattr(memory, "measure_peak_bytes", measure_peak_bytes)
    below_base, capacity = memory.measure_capacities({"cap_megabytes": [200, 1000]}, "gated")
    assert below_base["experts"] == 0
    assert capacity["peak"] == measured_peaks[capacity["experts"]]
    assert 980e6 < capacity["peak"] <= 1000e6


def test_measure_peak_bytes_runs_resized_checkpoint():
    assert memory.measure_peak_bytes({"hidden_size": 32, "intermediate_size": 64}, "linear", 1000) > 100e6


@pytest.mark.slow
def test_paper_study_writes_all_tables_and_reuses_results(options):
    config = load_tiny_config("paper-cpu", max_steps=2)
    config |= {"experts": [4, 8], "ablation_experts": 4, "seeds": [0], "workers": 1}
    config["memory"] = {"hidden_size": 32, "intermediate_size": 64, "experts": [8, 16], "cap_megabytes": []}
    run_paper_study(options, config)
    tables = (options.out / "tables.md").read_text()
    for row_label in (*variants.MAIN_VARIANTS, *variants.get_ablation_overrides(4), "4 bits per angle"):
        assert f"| {row_label} | " in tables
    assert "nan" not in tables
    assert "dense ternary" in (options.out / "perplexity.svg").read_text()

    modification_times = get_result_modification_times(options.out)
    run_paper_study(options, config)
    assert get_result_modification_times(options.out) == modification_times


@pytest.mark.slow
def test_compare_defaults_reports_every_variant_and_calibrated_gate(options):
    config = load_tiny_config("paper-defaults", max_steps=2) | {"experts": [4], "ablation_experts": 4, "seeds": [0]}
    config["speed"] = {"rounds": 1, "prefill_tokens": 64, "decode_tokens": 2, "model": TINY_MODEL}
    compare_defaults(options, config)
    tables = (options.out / "tables.md").read_text()
    for variant in config["learning_rates"]:
        assert f"| {variant} | 4 | " in tables
    active_experts = re.search(rf"{variants.SPARSE_GATE} \| (\d\.\d+) ", tables)[1]
    assert float(active_experts) == pytest.approx(config["sparse_gate"]["target_active_experts"], abs=0.05)


def test_gpu_config_has_paper_dimensions(tmp_path):
    config = load_config("paper-gpu")
    assert TrainingArguments(tmp_path, use_cpu=True, **config["training"]).bf16
    with torch.device("meta"):
        experts = variants.build_model(variants.ORBITS, 256, config).model.layers[0].mlp.experts
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size) == (256, 512, 2048)


def test_piqa_predicts_more_likely_solution():
    model = tiny.make_source_model()
    tokenizer = tiny.make_tokenizer()
    letter_ids = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    questions = []
    for label, goal in enumerate(("open a jar", "dry")):
        prompt_ids = torch.tensor([tokenizer.encode(f"Question: {goal}\nAnswer: ")])
        letter_logits = model(prompt_ids).logits[0, -1, letter_ids]
        solutions = [tokenizer.decode(letter_ids[letter_logits.argmin()])]
        solutions.insert(label, tokenizer.decode(letter_ids[letter_logits.argmax()]))
        questions.append({"goal": goal, "sol1": solutions[0], "sol2": solutions[1], "label": label})
    assert piqa.measure_accuracy(model, tokenizer, questions) == 1
    mislabeled_questions = [question | {"label": 1 - question["label"]} for question in questions]
    assert piqa.measure_accuracy(model, tokenizer, mislabeled_questions) == 0


def test_sizes_reports_each_conversion_and_rejects_changed_inputs(options, tmp_path):
    options.source = tmp_path / "source"
    options.code = options.data[0]
    options.gsm8k = tmp_path / "gsm8k.jsonl"
    options.piqa = [tmp_path / "piqa.jsonl", tmp_path / "labels"]
    tiny.save_source(options.source)
    options.gsm8k.write_text("".join(f'{{"question": "{n}+1?", "answer": "{n + 1}"}}\n' for n in range(40)))
    (tmp_path / "piqa.jsonl").write_text('{"goal": "g", "sol1": "a", "sol2": "bb"}\n')
    (tmp_path / "labels").write_text("1\n")
    config = load_config("sizes") | {
        "length": 32,
        "conversions": [{"bits": 2.5}, {"bits": 4}],
        "options": {"data": options.data[0], "calibration_tokens": 1024, "effort": 0},
    }
    compare_sizes(options, config)
    low_bit_scores = json.loads((options.out / "bits_2.5.measured.json").read_text())["texts"]
    high_bit_scores = json.loads((options.out / "bits_4.measured.json").read_text())["texts"]
    for text_name in ("text", "code", "GSM8K"):
        assert high_bit_scores[text_name]["kl_divergence"] < low_bit_scores[text_name]["kl_divergence"]
    assert "| --bits 2.5 |" in (options.out / "report.md").read_text()
    assert (options.out / "sizes.svg").exists()
    with pytest.raises(ValueError, match="pass a new output directory"):
        compare_sizes(options, config | {"length": 16})


@pytest.fixture
def ablate_tiny_source(tmp_path, capsys):
    """A function that runs the ablation, and returns its rows as (method, bits per weight, error)."""

    def ablate(source_settings, **options):
        tiny.save_source(tmp_path / "source", **source_settings)
        run_ablation(Namespace(source=tmp_path / "source", cache=tmp_path / "cache", layer=None, **options))
        rows = re.findall(r"\| (.+?) \| ([\d.]+) \| ([\d.]+) \|", capsys.readouterr().out)
        return [(method, float(bits), float(error)) for method, bits, error in rows]

    return ablate


def test_ablation_compares_methods_at_equal_bytes(ablate_tiny_source):
    source_settings = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 8, "num_hidden_layers": 1}
    rows = ablate_tiny_source(source_settings, calibration_tokens=1024, bits=[1, 2, 3], shared=False)
    methods = ["exact planes", "trellis, one rate", "+ a rate per tile", "+ pruning"]
    assert [method for method, _, _ in rows] == [methods[1], methods[3], *methods, *methods]
    for rate, group in ((1, rows[:2]), (2, rows[2:6]), (3, rows[6:])):
        overhead = 32 / 128  # of the scales; tables and angles add under 0.05 bits
        assert [bits for _, bits, _ in group] == pytest.approx([rate + overhead] * len(group), abs=0.1)
        errors = {method: error for method, _, error in group}
        if rate > 1:
            assert errors["trellis, one rate"] < 0.7 * errors["exact planes"]


def test_ablation_shows_learned_butterflies_reduce_shared_substrate_error(ablate_tiny_source):
    rows = ablate_tiny_source({"num_local_experts": 8}, calibration_tokens=4096, bits=[], shared=True)
    errors = {method: error for method, _, error in rows}
    assert errors["1 substrate, learned butterflies"] < errors["1 substrate, Hadamard, trained"]
