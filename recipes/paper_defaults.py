"""Compare the experts of `bmoe pretrain` with a dense model of their bytes, and the sparse gate with softmax.

python recipes/paper_defaults.py OUT --data articles.txt
"""

from argparse import Namespace
from functools import partial

from bmoe_conversion.training.settings import build_pretraining_config
from command_line import Config, build_parser, run_recipe
from paper_study import gate_speed, quality, report, variants
from paper_study.inputs import load_dataset, make_cache_directory
from reporting import load_or_compute


def _list_sweeps(config: Config) -> list[list[quality.Run]]:
    """Return, for each seed, variant and expert count, a run for each of the variant's learning rates."""
    compared_variants = (variants.DEFAULTS, variants.DENSE_DEFAULT_BYTES)
    cases = [(variant, count) for count in config["experts"] for variant in compared_variants]
    cases.append((variants.SPARSE_GATE, config["ablation_experts"]))
    return [
        [
            quality.Run(variant=variant, expert_count=count, seed=seed, learning_rate=rate)
            for rate in config["learning_rates"][variant]
        ]
        for seed in config["seeds"]
        for variant, count in cases
    ]


def compare_defaults(options: Namespace, config: Config) -> None:
    default_fields = build_pretraining_config(config["model"]).to_dict()
    dataset, quality_directory = load_dataset(options, config, default_fields | config["sparse_gate"])
    get_result = partial(quality.load_or_train, config=config, dataset=dataset, cache_directory=quality_directory)
    results = [min(map(get_result, runs), key=quality.get_validation_perplexity) for runs in _list_sweeps(config)]
    speed_directory = make_cache_directory(options.out, config["speed"], config["sparse_gate"], default_fields)
    speeds = load_or_compute(speed_directory / "speed.json", partial(gate_speed.measure_gate_speeds, config))
    markdown = "\n".join([report.format_run_table(results), report.format_speed_table(speeds)])
    (options.out / "tables.md").write_text(markdown, encoding="utf-8")
    print(markdown)


if __name__ == "__main__":
    run_recipe(compare_defaults, build_parser(__doc__, "paper-defaults.toml"))
