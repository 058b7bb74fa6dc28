"""Measure the claims of the ButterflyMoE paper, and write tables and plots to OUT. The same command resumes.

python recipes/paper.py OUT --data articles.txt
"""

from argparse import Namespace
from functools import partial

from command_line import Config, build_parser, run_recipe
from paper_study import memory, quality, report
from paper_study.inputs import load_dataset, make_cache_directory
from reporting import load_or_compute


def run_paper_study(options: Namespace, config: Config) -> None:
    dataset, quality_directory = load_dataset(options, config, config["orbits"])
    results = quality.train_all_variants(config, dataset, quality_directory)

    memory_config = config["memory"]
    memory_directory = make_cache_directory(options.out, memory_config)
    layer_sizes = load_or_compute(memory_directory / "sizes.json", partial(memory.measure_layer_sizes, memory_config))
    capacities: list[memory.Capacity] = []
    if memory_config["cap_megabytes"]:
        for expert_form in memory.MATRICES_PER_EXPERT:
            measure = partial(memory.measure_capacities, memory_config, expert_form)
            capacities += load_or_compute(memory_directory / f"caps-{expert_form}.json", measure)

    window_length = config["data"]["length"]
    token_counts = ", ".join(f"{len(windows) * window_length:,} {split}" for split, windows in dataset.items())
    sections = [
        f"Tokens: {token_counts}.\n",
        *report.format_quality_tables(results, config),
        *report.format_memory_tables(layer_sizes, capacities),
    ]
    markdown = "\n".join(sections)
    (options.out / "tables.md").write_text(markdown, encoding="utf-8")
    report.plot_perplexity(options.out / "perplexity.svg", results, config["experts"])
    report.plot_memory(options.out / "memory.svg", layer_sizes)
    print(markdown)


if __name__ == "__main__":
    run_recipe(run_paper_study, build_parser(__doc__, "paper-cpu.toml"))
