"""The kernels behind a roofline: those that find the roofs, and the layers that are placed under them.

They run in a worker, which `roofs.py` has pinned to its cores.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from gpucast.capture.ops import torch_private
from gpucast.profiling.placement import configure_kernels
from gpucast.profiling.roofs import Roof, TimedLayer
from gpucast.profiling.target import Target
from gpucast.profiling.timer import TimerResult, clock_for, time_step
from gpucast.workload import PRECISIONS

Probe = tuple[str, float, Callable[[], object]]  # a name, the FLOPs or bytes of one call, and the call

CHANNELS = 256
SIDE = 32
_STRICT = PRECISIONS["fp32-strict"]
_FASTER = {"tf32": PRECISIONS["tf32"], "fp16": PRECISIONS["fp16"], "bf16": PRECISIONS["bf16"]}
_LEAST_SAMPLE_MS = 5.0
_LONGEST_MATMUL_MS = 100.0


@torch.no_grad()
def measure_roof(scope: str, target: Target, buffer_bytes: int, seconds: float, with_kernels: bool) -> Roof:
    """The roofs of one scope.

    Args:
        scope: Its name.
        target: The GPU, or the CPU with its threads.
        buffer_bytes: The size of each buffer that is streamed.
        seconds: The longest that a probe is repeated.
        with_kernels: Whether to time the layers too.
    """
    if target.kind == "cuda":
        device = torch.device("cuda", target.index)
        torch.cuda.set_device(device)
        lacking = () if torch.cuda.is_bf16_supported(including_emulation=False) else ("bf16",)
    else:
        device = torch.device("cpu")
        torch.set_num_threads(target.threads or 1)
        lacking = ("tf32",)

    other_tflops: dict[str, float] = {}  # as plain numbers, so that their matrices are freed
    for name, precision in _FASTER.items():
        if name not in lacking:
            configure_kernels(precision)
            dtype = getattr(torch, precision.arithmetic)
            other_tflops[name] = _Peak(_compute_probes(device, dtype), device, seconds).per_s / 1e12
    configure_kernels(_STRICT)
    compute = _Peak(_compute_probes(device, torch.float32), device, seconds)
    memory = _Peak(_streams(device, buffer_bytes), device, seconds)

    probed = []
    for layout in _layouts(device) if with_kernels else ():
        for name, flops, traffic_bytes, call in _layers(device, layout, buffer_bytes):
            # Clocks and neighbours change a machine's speed from second to second, so a roof is probed again
            # on both sides of every kernel that it bounds.
            bound = compute if flops / compute.per_s > traffic_bytes / memory.per_s else memory
            bound.probe_again()
            probed.append((name, layout, flops, traffic_bytes, _time_call(call, device, seconds)))
            bound.probe_again()
    return Roof(
        scope=scope,
        threads=target.threads,
        compute_tflops={"fp32": compute.per_s / 1e12} | other_tflops,
        memory_gbps=memory.per_s / 1e9,
        streams_gbps={name: rate / 1e9 for name, rate in memory.rates.items()},
        buffer_bytes=buffer_bytes,
        kernels=tuple(
            TimedLayer(
                name=name,
                layout=layout,
                flops_per_byte=flops / traffic_bytes,
                tflops=flops / timed.median_ms / 1e9,
                share_of_roof=max(flops / compute.per_s, traffic_bytes / memory.per_s) * 1e3 / timed.median_ms,
                noise=timed.spread_ms / timed.median_ms,
            )
            for name, layout, flops, traffic_bytes, timed in probed
        ),
    )


class _Peak:
    """The best rate that any of some probes has reached."""

    def __init__(self, probes: Iterator[Probe], device: torch.device, seconds: float) -> None:
        self._probes = {name: (amount, call) for name, amount, call in probes}
        self._device = device
        self._seconds = seconds
        self.rates = {name: self._rate(name) for name in self._probes}

    @property
    def per_s(self) -> float:
        return max(self.rates.values())

    def probe_again(self) -> None:
        fastest = max(self.rates, key=self.rates.__getitem__)
        self.rates[fastest] = max(self.rates[fastest], self._rate(fastest))

    def _rate(self, name: str) -> float:
        amount, call = self._probes[name]
        return amount / _time_call(call, self._device, self._seconds).best_ms * 1e3


def _time_call(call: Callable[[], object], device: torch.device, seconds: float) -> TimerResult:
    """The time of one call. Short ones run back to back, so that launching and synchronising do not count."""
    clock = clock_for([device])
    calls = math.ceil(_LEAST_SAMPLE_MS / _once_ms(call, device))

    def step(_: object) -> None:
        for _ in range(calls):
            call()

    timed = time_step(step, clock, seconds)
    return TimerResult(
        median_ms=timed.median_ms / calls,
        spread_ms=timed.spread_ms / calls,
        best_ms=timed.best_ms / calls,
        repeats=timed.repeats,
        stable=timed.stable,
        phases_ms={},
    )


def _once_ms(call: Callable[[], object], device: torch.device) -> float:
    return min(clock_for([device]).run(lambda _: call())[0] for _ in range(2))


def _compute_probes(device: torch.device, dtype: torch.dtype) -> Iterator[Probe]:
    """Kernels that only arithmetic limits, with their FLOPs."""

    def matmul(side: int) -> Callable[[], object]:
        left, right, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
        return lambda: torch.mm(left, right.T, out=out)

    # A precision that the processor lacks is emulated a hundred times slower, so sizes grow only while time allows.
    side = 128
    while side < 8192 and _once_ms(matmul(side), device) * 8 < _LONGEST_MATMUL_MS:
        side *= 2
    for one in (side // 2, side):
        yield f"matmul {one}", 2.0 * one**3, matmul(one)

    if "onednn" in _layouts(device) and dtype == torch.float32:
        # The BLAS library can be far from the peak on another maker's processor. oneDNN's kernels, on data in cache,
        # are little else than fused multiply-adds, and which of them comes nearest depends on the processor.
        threads = torch.get_num_threads()
        for width in (128, 512):
            rows, weight = (torch.randn(count, width).to_mkldnn() for count in (2048 * threads, width))
            yield f"oneDNN matmul {width}", 2.0 * rows.numel() * width, partial(functional.linear, rows, weight)
        for channels in (64, 128):
            images, weight = torch.randn(2 * threads, channels, 34, 34), torch.randn(channels, channels, 5, 5)
            flops = 2.0 * len(images) * 30 * 30 * weight.numel()
            last = (each.contiguous(memory_format=torch.channels_last) for each in (images, weight))
            yield f"channels-last convolution {channels}", flops, partial(functional.conv2d, *last)
            weight = torch_private.reorder_mkldnn_conv2d_weight(weight)
            yield f"blocked convolution {channels}", flops, partial(functional.conv2d, _blocked(images), weight)


def _streams(device: torch.device, buffer_bytes: int) -> Iterator[Probe]:
    """Give passes over buffers larger than the cache, with their bytes. The machine decides which is fastest."""
    # Each thread fills the part that it later streams, which puts those pages on its own NUMA node.
    first, second = (torch.ones(buffer_bytes // 4, device=device) for _ in range(2))
    yield "read", 2 * buffer_bytes, lambda: torch.dot(first, second)
    yield "write", buffer_bytes, lambda: second.fill_(1.0)
    yield "copy", 2 * buffer_bytes, lambda: second.copy_(first)
    yield "update", 2 * buffer_bytes, first.neg_
    yield "add", 3 * buffer_bytes, lambda: second.add_(first)


def _layouts(device: torch.device) -> list[str]:
    return ["nchw", "nhwc"] + (["onednn"] if device.type == "cpu" and torch.backends.mkldnn.is_available() else [])


def _blocked(images: torch.Tensor) -> torch.Tensor:
    """A tensor of this shape in oneDNN's blocked layout (nChw8c or nChw16c), which only a convolution hands out."""
    channels = images.shape[1]
    return functional.conv2d(images.to_mkldnn(), torch.eye(channels).view(channels, channels, 1, 1).to_mkldnn())


def _layers(
    device: torch.device, layout: str, buffer_bytes: int
) -> Iterator[tuple[str, float, int, Callable[[], object]]]:
    """Give each layer's name, FLOPs, least traffic (inputs, weights and outputs once) and call."""

    def plain(*shape: int) -> torch.Tensor:
        values = torch.empty(shape, device=device).copy_(torch.randn(shape[1:], device=device))
        return values.to_mkldnn() if layout == "onednn" else values

    def images(count: int) -> torch.Tensor:
        values = torch.randn(1, CHANNELS, SIDE, SIDE, device=device).repeat(count, 1, 1, 1)
        if layout == "onednn":
            return _blocked(values)
        return values.contiguous(memory_format=torch.channels_last) if layout == "nhwc" else values

    def by_pixel(values: torch.Tensor) -> torch.Tensor:
        """Channels last in shape, as linear and layer norm take them. They are last in memory unless under nchw."""
        return plain(len(values) * SIDE * SIDE, CHANNELS) if layout == "onednn" else values.permute(0, 2, 3, 1)

    small = images(128 if device.type == "cuda" else 4 * torch.get_num_threads())
    # At stride 2 no library uses Winograd's method or an FFT, which would do fewer operations than are counted.
    filters = plain(CHANNELS, CHANNELS, 3, 3)
    if layout == "nhwc":
        filters = filters.contiguous(memory_format=torch.channels_last)
    outputs = len(small) * CHANNELS * ((SIDE - 1) // 2) ** 2
    traffic_bytes = 4 * (small.numel() + filters.numel() + outputs)
    yield (
        "convolution",
        2.0 * outputs * 9 * CHANNELS,
        traffic_bytes,
        lambda: functional.conv2d(small, filters, stride=2),
    )

    rows, weight = by_pixel(small), plain(CHANNELS, CHANNELS)
    traffic_bytes = 4 * (2 * rows.numel() + weight.numel())
    yield "linear", 2.0 * rows.numel() * CHANNELS, traffic_bytes, lambda: functional.linear(rows, weight)

    # The rest are bound by memory, and could beat its roof on data that stayed in the cache.
    large = images(max(1, buffer_bytes // (4 * CHANNELS * SIDE * SIDE)))
    count = large.numel()
    yield "pooling", 1.0 * count, 5 * count, lambda: functional.avg_pool2d(large, 2)
    yield "GELU", 12.0 * count, 8 * count, lambda: functional.gelu(large)
    if layout != "onednn":  # PyTorch has no way to oneDNN's layer norm
        pixels, scale = by_pixel(large), plain(CHANNELS)
        yield "layer norm", 7.0 * count, 8 * count, lambda: functional.layer_norm(pixels, [CHANNELS], scale, scale)
