"""Formats the result of each command as plain text."""

import math
from collections.abc import Sequence

from bmoe_conversion import (
    AdapterConversion,
    Benchmark,
    Conversion,
    Export,
    Inspection,
    Packing,
    Plan,
    Scores,
    Speed,
    Training,
)
from bmoe_conversion.pipeline.plan import SizeChoice, format_duration

_COLUMN_SEPARATOR = "   "


def _format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB"


def _format_optional(value: float | None, template: str, unit: float = 1) -> str:
    """Return `value / unit` in `template`, or an empty string if `value` is None."""
    return "" if value is None else template.format(value / unit)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and all others to the right."""
    label_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *cells in rows:
        aligned_cells = [cell.rjust(width) for cell, width in zip(cells, cell_widths, strict=True)]
        lines.append(_COLUMN_SEPARATOR.join([label.ljust(label_width), *aligned_cells]))
    return "\n".join(lines)


def _format_size_choices(choices: Sequence[SizeChoice]) -> str:
    rows = [["--bits", "size", f"memory at {choices[0].context:,} tokens", "tokens/s on this CPU", "perplexity"]]
    rows += [
        [
            str(choice.bits),
            _format_megabytes(choice.bytes),
            _format_megabytes(choice.memory_bytes),
            f"{choice.tokens_per_second:,.1f}",
            f"{choice.granite_perplexity_ratio - 1:+.0%}",
        ]
        for choice in choices
    ]
    note = "The change in perplexity was measured on Granite 3.1 1B-A400M. The other columns are estimates."
    return f"{_format_table(rows)}\n{note}"


def format_plan(plan: Plan) -> str:
    heading = (
        f"{plan.architecture}: {plan.weights / 1e9:,.2f} billion weights in {plan.layers} layers become about "
        f"{_format_megabytes(plan.bytes)}.\n{plan.format_summary()}"
    )
    rows = [["estimates", "time", "memory", "disk"]]
    for stage in plan.stages:
        if not stage.left_out:
            rows.append([stage.name, format_duration(stage.seconds), _format_megabytes(stage.memory_bytes), ""])
    if plan.download_bytes:
        rows.append(["Downloading", "", "", _format_megabytes(plan.download_bytes)])
    rows += [
        [
            "All",
            format_duration(plan.seconds),
            _format_megabytes(plan.memory_bytes),
            _format_megabytes(plan.disk_bytes),
        ],
        ["Free here", "", _format_megabytes(plan.free_memory_bytes), _format_megabytes(plan.free_disk_bytes)],
    ]
    sections = [heading, _format_table(rows)]
    if plan.sizes:
        sections.append(_format_size_choices(plan.sizes))
    return "\n\n".join(sections)


def format_conversion(conversion: Conversion) -> str:
    rows = [
        ["", "before", "after"],
        ["Size", _format_megabytes(conversion.source_bytes), _format_megabytes(conversion.bytes)],
        ["Held-out perplexity", f"{conversion.source_perplexity:.3f}", f"{conversion.perplexity:.3f}"],
        ["KL divergence (nats)", "", f"{conversion.kl_divergence:.4f}"],
    ]
    return f"Wrote {conversion.out} in {conversion.seconds / 60:.1f} minutes.\n{_format_table(rows)}"


def format_scores(scores: Scores) -> str:
    rows = [["Tokens scored", f"{scores.tokens:,}"], ["Perplexity", f"{scores.perplexity:.3f}"]]
    if scores.reference_perplexity is not None:
        rows += [
            ["Perplexity of the source", f"{scores.reference_perplexity:.3f}"],
            ["KL divergence (nats)", f"{scores.kl_divergence:.4f}"],
            ["Top-1 agreement", f"{scores.top1_agreement:.1%}"],
        ]
    return _format_table(rows)


def format_inspection(inspection: Inspection) -> str:
    matrix_counts = ", ".join(
        f"{matrix_count:,} with {plane_count}" for plane_count, matrix_count in inspection.matrices_by_planes.items()
    )
    rate_fractions = ", ".join(
        f"{fraction:.1%} at {rate}" if rate else f"{fraction:.1%} pruned"
        for rate, fraction in inspection.expert_weights_by_rate.items()
    )
    heading = (
        f"{inspection.architecture}, format {inspection.format_version}: {inspection.experts:,} experts on "
        f"{inspection.substrates:,} substrates in {inspection.layers} layers\n"
        f"Matrices by planes: {matrix_counts}\n"
        f"Expert weights by bits in memory: {rate_fractions}\n"
        f"{inspection.bits_per_expert_weight:.3g} bits per expert weight"
    )
    total_file_bytes = sum(inspection.file_bytes.values())

    def format_row(label: str, file_bytes: int, memory_bytes: int) -> list[str]:
        share = f"{file_bytes / total_file_bytes:.1%}"
        return [label, _format_megabytes(file_bytes), share, _format_megabytes(memory_bytes)]

    rows = [["", "files", "share", "memory"]]
    for component, file_bytes in inspection.file_bytes.items():
        rows.append(format_row(component, file_bytes, inspection.memory_bytes.get(component, 0)))
    rows.append(format_row("total", total_file_bytes, sum(inspection.memory_bytes.values())))
    return f"{heading}\n\n{_format_table(rows)}"


def format_training(training: Training) -> str:
    losses = (training.loss_before, training.loss_trained, training.loss)
    rows = [
        ["", "before", "trained", "saved"],
        ["Held-out loss (nats)", *(f"{loss:.4f}" for loss in losses)],
        ["Perplexity", *(f"{math.exp(loss):.3f}" for loss in losses)],
        ["Size", "", "", _format_megabytes(training.bytes)],
    ]
    return f"Wrote {training.out} after {training.steps:,} steps.\n{_format_table(rows)}"


def format_packing(packing: Packing) -> str:
    rows = [
        ["", "before", "after"],
        ["Size", _format_megabytes(packing.bytes_before), _format_megabytes(packing.bytes)],
        ["Perplexity", f"{packing.perplexity_before:.3f}", f"{packing.perplexity:.3f}"],
        ["KL divergence (nats)", "", f"{packing.kl_divergence:.4f}"],
        ["Top-1 agreement", "", f"{packing.top1_agreement:.1%}"],
    ]
    if packing.angles:
        rows += [
            ["Angles moved (radians, RMS)", "", f"{packing.angle_error:.4f}"],
            ["Angles kept as floats", "", f"{packing.float_angles:,} of {packing.angles:,}"],
        ]
    return f"Wrote {packing.out}.\n{_format_table(rows)}"


def format_adapter_conversion(conversion: AdapterConversion) -> str:
    rows = [["Neurons", f"{conversion.neurons:,}"], ["Pruned, without an update", f"{conversion.pruned_neurons:,}"]]
    return f"Wrote {conversion.out}.\n{_format_table(rows)}"


def format_export(export: Export) -> str:
    rows = [["Size", _format_megabytes(export.bytes)]]
    return f"Wrote {export.out} as {export.architecture}.\n{_format_table(rows)}"


def _format_speed_row(speed: Speed) -> list[str]:
    return [
        speed.name,
        f"{speed.prefill:,.0f} tok/s",
        f"{speed.decode:,.1f} tok/s",
        _format_optional(speed.first_token_seconds, "{:.2f} s"),
        _format_optional(speed.load_seconds, "{:.2f} s"),
        _format_optional(speed.start_seconds, "{:.2f} s"),
        _format_optional(speed.peak_bytes, "{:,.0f} MB", unit=1e6),
    ]


def format_benchmark(benchmark: Benchmark) -> str:
    heading_lines = [
        f"{benchmark.instruction_set}, {benchmark.threads} threads, batch size {benchmark.batch}: the memory bandwidth "
        f"is {benchmark.memory_bandwidth / 1e9:.1f} GB/s, the int8 peak {benchmark.integer_peak / 1e12:.2f} TOPS.",
        _format_optional(benchmark.prefill_share, "Prefill reaches {:.0%} of that peak."),
        _format_optional(benchmark.decode_share, "Decoding reaches {:.0%} of that bandwidth."),
        _format_optional(benchmark.experts_share, "The experts' kernel alone reaches {:.0%} of the bandwidth."),
    ]
    if benchmark.device != "cpu":
        heading_lines = [
            f"{benchmark.device}, batch size {benchmark.batch}, without CUDA graphs. Peak memory is the host's."
        ]
    heading = "\n".join(line for line in heading_lines if line)
    rate_labels = [f"prefill {benchmark.prompt}", f"decode {benchmark.new}"]
    rows = [["", *rate_labels, "first token", "load", "load to token", "peak memory"]]
    rows += [_format_speed_row(speed) for speed in (benchmark.model, *benchmark.peers)]
    if benchmark.peers:
        ratios = [_format_optional(ratio, "{:.2f}x") for ratio in (benchmark.prefill_ratio, benchmark.decode_ratio)]
        rows.append(["over the fastest peer", *ratios, "", "", "", ""])
    return f"{heading}\n\n{_format_table(rows)}"
