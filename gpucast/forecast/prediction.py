"""The answer to one question about a step, and its summary for people."""

from dataclasses import asdict, dataclass, field
from typing import Any

from gpucast.forecast.phrases import (
    ABOVE_LINEAR,
    duration,
    figure_text,
    gpus_text,
    is_above_linear,
    keywords_text,
    limit_text,
    model_text,
    nodes_text,
    power_text,
    range_text,
    share_text,
    summary_text,
)


@dataclass(frozen=True)
class BasePrediction:
    """How the answers about a step and about generation are saved and shown."""

    def to_dict(self) -> dict[str, Any]:
        """Every field, as the command prints them with `--json`."""
        return asdict(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython and Jupyter show this in place of the fields."""
        printer.text(str(self))


@dataclass(frozen=True, kw_only=True)
class Prediction(BasePrediction):
    model: str
    gpu: str
    batch: int  # per replica, and per pass when gradients are accumulated
    mode: str
    precision: str
    gpus: int
    # What was given, or else assumed. None where it does not apply, such as the network of one node.
    link: str | None = None
    network: str | None = None
    strategy: str = "ddp"
    framework: str = "torch"
    gpus_per_node: int | None = None
    instance: str | None = None  # the cloud's instance type, if `gpu` named one
    model_class: str | None = None
    size: int | None = None
    seq_len: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the other keywords that differ from their defaults

    latency_ms: float  # one step
    latency_range_ms: tuple[float, float]  # its 90% interval
    samples_per_step: int | None = None  # over all replicas and passes
    samples_per_s: float  # over all replicas
    tokens_per_s: float | None = None  # given `seq_len`
    mfu: float | None = None  # the model's FLOPs as a share of the GPUs' dense peak for their arithmetic
    limit: str  # what takes most of the step: compute, memory (its bandwidth), launch, link or input
    scaling_efficiency: float  # throughput as a share of `gpus` times one GPU's
    exposed_communication_ms: float  # what the other GPUs add to the step
    epoch_s: float | None  # given `samples` or `tokens`

    # By the GPUs' own sensors, with 90% intervals. None on a CPU, and from a checkpoint that has learned no energy.
    power_w: float | None = None  # the mean of each GPU
    power_range_w: tuple[float, float] | None = None
    energy_j: float | None = None  # of one step, on all GPUs
    energy_range_j: tuple[float, float] | None = None
    energy_per_sample_j: float | None = None
    epoch_energy_kwh: float | None = None
    epoch_energy_range_kwh: tuple[float, float] | None = None

    flops: int  # the forward pass of one batch
    parameters: int

    peak_allocated_bytes: int  # per GPU, as torch.cuda.max_memory_allocated
    peak_device_bytes: int  # per GPU, as nvidia-smi
    peak_device_range_bytes: tuple[int, int] | None = None  # its 90% interval
    memory_bytes: dict[str, int]  # the parts of peak_device_bytes
    fits: bool  # at the low end of that interval
    tight: bool = False  # it fits there, but not at the high end
    max_batch: int | None  # the largest batch that fits: 0 if none does, None if the model takes no other batch
    max_safe_batch: int | None = None  # the largest that is not tight
    fits_with: list[dict[str, Any]] = field(default_factory=list)  # if it does not: keywords that make it fit

    price_per_hour: float | None = None  # of all the GPUs, given `prices`. Only a step that fits has costs
    cost_per_million_samples: float | None = None
    cost_per_epoch: float | None = None

    launch: str | None = None  # in training, the framework's own flags or settings for this step
    calibrated: bool = False  # the checkpoint was fitted to your own steps on this GPU
    warnings: list[str]

    def __str__(self) -> str:
        return _summary(self)


def _summary(p: Prediction) -> str:
    step, low, high = map(figure_text, (p.latency_ms, *p.latency_range_ms))
    exposed = f"{figure_text(p.exposed_communication_ms)} ms of exposed communication"
    parts = ", ".join(f"{name} {_gib(size)}" for name, size in p.memory_bytes.items() if size >= 2**30 / 200)
    launch = (p.launch or "") if "framework" in p.settings else ""
    rows = [
        ("model", f"{model_text(vars(p))}, {figure_text(p.flops / 1e9)} GFLOPs per forward pass"),
        ("settings", keywords_text({"framework": p.framework} | p.settings)),
        ("layout", layout_text(p)),
        ("step", f"{step} ms (90% interval {low} to {high}), limit: {limit_text(p.limit)}"),
        ("throughput", throughput_text(p)),
        ("scaling", p.gpus > 1 and f"{p.scaling_efficiency:.0%} of linear, {exposed}"),
        ("", is_above_linear(p.scaling_efficiency) and ABOVE_LINEAR),
        ("epoch", epoch_text(p)),
        ("energy", p.fits and energy_text(p)),
        ("", p.fits and p.epoch_energy_kwh and f"{range_text(vars(p), 'epoch_energy_kwh', 'kWh')} for the epoch"),
        ("cost", cost_text(p)),
        ("memory", memory_text(p)),
        ("", parts),
        ("fits", fits_text(p)),
        *(("launch" * (not number), line) for number, line in enumerate(launch.splitlines())),
        ("calibrated", p.calibrated and "yes, to your own steps on this GPU"),
    ]
    title = f"{p.model} on {gpus_text(vars(p))}: {p.mode}, {p.precision}, batch {p.batch:,}"
    if p.samples_per_step not in (None, p.batch):
        title += f" ({p.samples_per_step:,} per step)"
    return summary_text(title, rows, p.warnings, p.fits)


def layout_text(p: Prediction) -> str:
    return f"{p.strategy} on {nodes_text(vars(p))}" if p.gpus > 1 else ""


def memory_text(p: Prediction) -> str:
    ends = f" (90% interval {' to '.join(map(_gib, p.peak_device_range_bytes))})" if p.peak_device_range_bytes else ""
    return f"{_gib(p.peak_device_bytes)} GiB on the device{ends}, {_gib(p.peak_allocated_bytes)} GiB allocated"


def fits_text(p: Prediction) -> str:
    if not p.fits:
        return "no"
    if p.tight:
        safe = {None: "", 0: ", even at a batch of 1"}.get(
            p.max_safe_batch, f"; a batch of {p.max_safe_batch or 0:,} has room"
        )
        return f"tight: it may run out of memory{safe}"
    if not p.max_batch or not p.max_safe_batch:
        return "yes"
    return f"yes, up to a batch of {p.max_safe_batch:,}" + f" (tight up to {p.max_batch:,})" * (
        p.max_batch > p.max_safe_batch
    )


def throughput_text(p: Prediction) -> str:
    parts = (
        f"{figure_text(p.samples_per_s)} samples/s",
        p.tokens_per_s and f"{figure_text(p.tokens_per_s)} tokens/s",
        p.mfu and f"{share_text(p.mfu)} of the peak FLOP rate (MFU)",
    )
    return ", ".join(map(str, filter(None, parts)))


def epoch_text(p: Prediction) -> str:
    if p.epoch_s is None:
        return ""
    low, high = (duration(p.epoch_s * end_ms / p.latency_ms) for end_ms in p.latency_range_ms)
    return f"{duration(p.epoch_s)} ({low} to {high}), {figure_text(p.epoch_s / 3600 * p.gpus)} GPU-hours"


def energy_text(p: Prediction) -> str:
    return f"{range_text(vars(p), 'energy_j', 'J')} a step, {power_text(vars(p))}" if p.energy_j else ""


def cost_text(p: Prediction) -> str:
    if p.price_per_hour is None or p.cost_per_million_samples is None:
        return ""
    epoch = "" if p.cost_per_epoch is None else f"{figure_text(p.cost_per_epoch)} for the epoch, "
    return f"{epoch}{figure_text(p.cost_per_million_samples)} per million samples, at {p.price_per_hour:,.4g} per hour"


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.2f}"
