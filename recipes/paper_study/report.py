"""The study's Markdown tables and SVG plots."""

from pathlib import Path
from statistics import fmean
from typing import Literal

from command_line import Config
from reporting import format_table, write_plot

from . import variants
from .gate_speed import GateSpeed
from .memory import MATRICES_PER_EXPERT, Capacity, LayerSize, estimate_energy
from .quality import RunResult

_STATISTIC_FORMATS = {
    "rounding error": ".1%",
    "peak before rotation": ".2f",
    "peak after rotation": ".2f",
    "diversity": ".3f",
}


def _select_runs(results: list[RunResult], variant: str, expert_count: int) -> list[RunResult]:
    """Return one result for each seed."""
    ignores_count = variant in variants.FIXED_SIZE_VARIANTS
    return [run for run in results if run["kind"] == variant and (ignores_count or run["experts"] == expert_count)]


def _format_perplexity(runs: list[RunResult]) -> str:
    """Format the mean and half the range over the seeds."""
    perplexities = [run["test"] for run in runs]
    return f"{fmean(perplexities):.2f} ± {(max(perplexities) - min(perplexities)) / 2:.2f}"


def _format_kilobytes(runs: list[RunResult]) -> str:
    return f"{runs[0]['bytes'] / 1e3:,.0f}"


def _format_statistic(runs: list[RunResult], name: str, format_spec: str, stage: Literal["before", "after"]) -> str:
    """Format the mean over the seeds, or return an empty string if the variant does not have the statistic."""
    if name not in runs[0][stage]:
        return ""
    return format(fmean(run[stage][name] for run in runs), format_spec)


def _format_count_header(expert_counts: list[int]) -> list[str]:
    return ["", *(f"{count} experts" for count in expert_counts)]


def _format_perplexity_table(results: list[RunResult], expert_counts: list[int]) -> str:
    rows = []
    for variant in variants.MAIN_VARIANTS:
        runs_by_count = [_select_runs(results, variant, count) for count in expert_counts]
        distinct_sizes = dict.fromkeys(map(_format_kilobytes, runs_by_count))
        learning_rate = runs_by_count[0][0]["learning_rate"]
        rows.append([variant, *map(_format_perplexity, runs_by_count), " / ".join(distinct_sizes), learning_rate])
    return format_table("Perplexity", [*_format_count_header(expert_counts), "feed-forward kB", "learning rate"], rows)


def _format_ablation_table(results: list[RunResult], expert_count: int) -> str:
    rows = []
    for variant in (variants.STANDARD_MOE, variants.ORBITS, *variants.get_ablation_overrides(expert_count)):
        runs = _select_runs(results, variant, expert_count)
        diversity = _format_statistic(runs, "diversity", ".3f", "after")
        active_experts = _format_statistic(runs, "active experts", ".2f", "after")
        rows.append([variant, _format_perplexity(runs), _format_kilobytes(runs), diversity, active_experts])
    header = ["", "perplexity", "feed-forward kB", "diversity", "active experts"]
    return format_table(f"Ablations at {expert_count} experts", header, rows)


def _format_packing_table(results: list[RunResult], expert_counts: list[int]) -> str:
    cells_by_angle_bits: dict[str, list[str]] = {}
    for expert_count in expert_counts:
        runs = _select_runs(results, variants.ORBITS, expert_count)
        latent_perplexity = fmean(run["latent"] for run in runs)
        perplexities_by_seed = [{"8": run["test"], **run["packed"]} for run in runs]
        for angle_bits in perplexities_by_seed[0]:
            packed_perplexity = fmean(perplexities[angle_bits] for perplexities in perplexities_by_seed)
            cells_by_angle_bits.setdefault(angle_bits, []).append(f"{packed_perplexity / latent_perplexity - 1:+.2%}")
    rows = [[f"{angle_bits} bits per angle", *cells] for angle_bits, cells in cells_by_angle_bits.items()]
    return format_table("Perplexity increase from packing", _format_count_header(expert_counts), rows)


def _format_statistics_table(results: list[RunResult], expert_count: int) -> str:
    runs = _select_runs(results, variants.ORBITS, expert_count)
    rows = []
    for name, format_spec in _STATISTIC_FORMATS.items():
        before = _format_statistic(runs, name, format_spec, "before")
        after = _format_statistic(runs, name, format_spec, "after")
        rows.append([name, before, after])
    return format_table(f"Expert statistics at {expert_count} orbits", ["", "before training", "after"], rows)


def format_quality_tables(results: list[RunResult], config: Config) -> list[str]:
    return [
        _format_perplexity_table(results, config["experts"]),
        _format_ablation_table(results, config["ablation_experts"]),
        _format_packing_table(results, config["experts"]),
        _format_statistics_table(results, config["ablation_experts"]),
    ]


def format_run_table(results: list[RunResult]) -> str:
    """Format a row for each variant and expert count, with the test perplexity of each seed."""
    rows = []
    for variant, expert_count in dict.fromkeys((run["kind"], run["experts"]) for run in results):
        runs = _select_runs(results, variant, expert_count)
        perplexities = ", ".join(f"{run['test']:.2f}" for run in runs)
        active_experts = _format_statistic(runs, "active experts", ".2f", "after")
        rows.append([variant, expert_count, perplexities, _format_kilobytes(runs), active_experts])
    return format_table("Perplexity", ["", "experts", "by seed", "feed-forward kB", "active experts"], rows)


def format_speed_table(speeds: list[GateSpeed]) -> str:
    rows = [
        [speed["variant"], f"{speed['active_experts']:.2f}", f"{speed['prefill']:.0f}", f"{speed['decode']:.0f}"]
        for speed in speeds
    ]
    return format_table("Tokens per second of CPU time", ["", "active experts", "prefill", "decode"], rows)


def _group_by_encoding(layer_sizes: list[LayerSize]) -> dict[str, list[LayerSize]]:
    """Group the sizes by a label that names the expert form and the angle precision."""
    groups: dict[str, list[LayerSize]] = {}
    for size in layer_sizes:
        groups.setdefault(f"{size['form']}, {size['bits']}-bit angles", []).append(size)
    return groups


def _format_size_table(layer_sizes: list[LayerSize], expert_counts: list[int]) -> str:
    rows = []
    for label, sizes in _group_by_encoding(layer_sizes).items():
        megabytes = [f"{size['resident'] / 1e6:.2f}" for size in sizes]
        compression_ratio = sizes[-1]["float32"] / sizes[-1]["resident"]
        rows.append([label, *megabytes, f"{compression_ratio:.0f}x"])
    header = ["experts", *map(str, expert_counts), "smaller than float32"]
    return format_table("Megabytes of one layer's experts", header, rows)


def _format_capacity_table(capacities: list[Capacity]) -> str:
    rows = []
    for capacity in capacities:
        peak_megabytes = round(capacity["peak"] / 1e6)
        base_megabytes = round(capacity["base"] / 1e6)
        rows.append([capacity["form"], capacity["cap"], f"{capacity['experts']:,}", peak_megabytes, base_megabytes])
    header = ["form", "limit, MB", "experts", "peak, MB", "peak with 8 experts, MB"]
    return format_table("Experts under a memory limit", header, rows)


def _format_energy_table(layer_sizes: list[LayerSize], expert_count: int) -> str:
    rows = []
    for expert_form in MATRICES_PER_EXPERT:
        for task, energy in estimate_energy(layer_sizes, expert_form, expert_count).items():
            millijoules = [f"{joules * 1e3:.3g}" for joules in (energy.float32_joules, energy.orbit_joules)]
            saving = 1 - energy.orbit_joules / energy.float32_joules
            rows.append([f"{expert_form}, {task}", *millijoules, f"{saving:.1%}"])
    return format_table(f"Modeled energy at {expert_count} experts", ["", "float32, mJ", "orbits, mJ", "saving"], rows)


def format_memory_tables(layer_sizes: list[LayerSize], capacities: list[Capacity]) -> list[str]:
    expert_counts = sorted({size["experts"] for size in layer_sizes})
    return [
        _format_size_table(layer_sizes, expert_counts),
        _format_capacity_table(capacities),
        _format_energy_table(layer_sizes, expert_counts[-1]),
    ]


def _plot_by_expert_count(
    path: Path, expert_counts: list[int], series: dict[str, list[float]], *, y_label: str, y_scale: str
) -> None:
    with write_plot(path) as axes:
        for label, values in series.items():
            axes.plot(expert_counts, values, marker="o", label=label)
        axes.set(xscale="log", yscale=y_scale, xlabel="experts", ylabel=y_label)
        axes.set_xticks(expert_counts, map(str, expert_counts))
        axes.minorticks_off()


def plot_perplexity(path: Path, results: list[RunResult], expert_counts: list[int]) -> None:
    series = {
        variant: [fmean(run["test"] for run in _select_runs(results, variant, count)) for count in expert_counts]
        for variant in variants.MAIN_VARIANTS
    }
    _plot_by_expert_count(path, expert_counts, series, y_label="test perplexity", y_scale="linear")


def plot_memory(path: Path, layer_sizes: list[LayerSize]) -> None:
    groups = _group_by_encoding(layer_sizes)
    gated_sizes = groups["gated, 8-bit angles"]
    series = {"gated, float32": [size["float32"] / 1e6 for size in gated_sizes]}
    for label, sizes in groups.items():
        series[label] = [size["resident"] / 1e6 for size in sizes]
    expert_counts = [size["experts"] for size in gated_sizes]
    _plot_by_expert_count(path, expert_counts, series, y_label="resident MB of one layer's experts", y_scale="log")
