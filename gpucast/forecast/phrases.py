"""The phrases and figures that summaries, tables and pages share."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from gpucast.dataset.measurement import range_name
from gpucast.io.text import printable

ABOVE_LINEAR = "A GPU that holds a share of the model also updates only that share, so scaling can pass 100%."


def summary_text(title: str, rows: Sequence[tuple[str, object]], warnings: Sequence[str], fits: bool) -> str:
    """Empty rows are left out. The warning that a workload does not fit is the first, and goes above all else."""
    first, others = ([], warnings) if fits else (warnings[:1], warnings[1:])
    lines = [
        *first,
        title,
        *(f"  {name:<11} {text}" for name, text in rows if text),
        *(f"Warning: {warning}" for warning in others),
    ]
    return "\n".join(map(printable, lines))


def gpus_text(fields: Mapping[str, Any]) -> str:
    """`fields` are those of `hardware_fields`, here and in `nodes_text`."""
    text = fields["gpu"] if fields["gpus"] == 1 else f"{fields['gpus']:,} x {fields['gpu']}"
    return f"{text} ({fields['instance']})" if fields["instance"] else text


def load_text(fields: Mapping[str, Any]) -> str:
    """`fields` are those of an answer about generation."""
    if rate := fields["request_rate"]:
        return f"{rate:,g} request{'s' * (rate != 1)} a second"
    return f"concurrency {fields['concurrency']:,}" if fields["concurrency"] else f"batch {fields['batch']:,}"


def nodes_text(fields: Mapping[str, Any]) -> str:
    """Empty for one GPU."""
    if fields["gpus"] == 1:
        return ""
    per_node = fields["gpus_per_node"]
    if (nodes := -(-fields["gpus"] // per_node)) == 1:
        return f"one node, link {fields['link']}"
    if per_node == 1:
        return f"{nodes:,} nodes of one GPU, network {fields['network']}"
    return f"{nodes:,} nodes of {per_node:,} GPUs, link {fields['link']}, network {fields['network']}"


def model_text(fields: Mapping[str, Any]) -> str:
    parts = (
        fields["model_class"],
        fields["size"] and f"{fields['size']:,} px images",
        fields["seq_len"] and f"{fields['seq_len']:,} tokens per sample",
        f"{fields['parameters']:,} parameters",
    )
    return ", ".join(map(str, filter(None, parts)))


def keywords_text(keywords: Mapping[str, Any]) -> str:
    return ", ".join(name if value is True else f"{name} {value_text(value)}" for name, value in keywords.items())


def value_text(value: object) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value)


def limit_text(limit: str) -> str:
    """ "memory" alone reads as running out of it."""
    return "memory bandwidth" if limit == "memory" else limit


def is_above_linear(scaling_efficiency: float) -> bool:
    return round(scaling_efficiency, 2) > 1


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else format(Decimal(f"{value:.3g}"), "f")


def money_text(amount: float) -> str:
    return f"{amount:,.2f}" if 1 <= amount < 100 else figure_text(amount)


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}"


def duration(seconds: float) -> str:
    units = (("days", 86_400, 4), ("h", 3600, 2), ("min", 60, 2))
    unit, size_s = next(((unit, size_s) for unit, size_s, least in units if seconds >= least * size_s), ("s", 1))
    return f"{figure_text(seconds / size_s)} {unit}"


def range_text(row: Mapping[str, Any], name: str, unit: str) -> str:
    """One of an answer's figures with its interval."""
    return "{} {unit} (90% interval {} to {})".format(*map(figure_text, (row[name], *row[range_name(name)])), unit=unit)


def power_text(row: Mapping[str, Any]) -> str:
    low, high = map(figure_text, row["power_range_w"])
    whose = "each GPU" if row["gpus"] * row.get("replicas", 1) > 1 else "the GPU"
    return f"at {figure_text(row['power_w'])} W ({low} to {high}) for {whose} alone"
