"""What message passing sees of a kernel: neither the batch nor the device."""

import numpy as np

from gpucast.gnn.encode import DTYPES, KERNEL_COLUMNS, KINDS, PHASES, Columns

_FLAGS = (
    *("input_gradient", "weight_gradient", "causal", "any_strided", "any_broadcast", "any_channels_last"),
    *("conv_channels_last", "transposed", "in_half", "in_strided", "in_channels_last"),
    *("out_half", "out_strided", "out_channels_last"),
)
_SIZES = ("in_last", "in_second", "in_spatial", "out_last", "out_second", "out_spatial", "groups", "out_pixels")
_SMALL_COUNTS = ("inputs", "outputs", "small_inputs", "in_rank", "out_rank", "kernel_area", "stride", "dilation")


def is_kind(kernels: Columns, *kinds: str) -> np.ndarray:
    return np.array([kind in kinds for kind in KINDS])[kernels["kind"].astype(np.intp)]


def is_depthwise(kernels: Columns) -> np.ndarray:
    return (kernels["groups"] > 1) & (kernels["groups"] == kernels["in_channels"])


def kernel_features(kernels: Columns) -> np.ndarray:
    """[kernels, KERNEL_FEATURES], each about unit size."""
    conv = is_kind(kernels, "conv")
    groups = np.maximum(kernels["groups"], 1)
    batched = is_kind(kernels, "attention") | (is_kind(kernels, "matmul") & (kernels["out_rank"] > 2))
    # In a plain matmul m carries the batch, and in a weight gradient k does.
    fixed_k = batched | (kernels["phase"] == 0)
    widths = np.stack(
        [
            np.where(conv, kernels["in_channels"] / groups, kernels.at("gemm_k", 1) * fixed_k),
            np.where(conv, kernels["out_channels"] / groups, kernels.at("gemm_n", 1)),
            np.where(conv, kernels["out_pixels"], kernels.at("gemm_m", 1) * batched),
            np.where(kernels["in_channels_last"] > 0, kernels["in_second"], kernels["in_last"]),
        ]
    )
    whole = widths.astype(np.int64)
    present = whole > 0
    power_of_two = whole & -whole
    depthwise = is_depthwise(kernels)
    dense = np.concatenate(
        [
            np.stack([kernels[name] for name in _FLAGS]),
            np.log1p(np.stack([kernels[name] for name in _SIZES])) / 3,
            np.log1p(np.minimum(np.stack([kernels[name] for name in _SMALL_COUNTS]), 256)),
            np.stack([depthwise, (groups > 1) & ~depthwise, batched, kernels["stride"] > 1]),
            # cuDNN has kernels of their own for narrow groups, and loops over other groups.
            np.stack([(groups > 1) & (widths[0] == width) for width in (2, 4, 8, 16, 32)]),
            np.stack([(groups > 1) & (widths[0] != widths[1]), conv & (kernels["in_channels"] < 8)]),
            np.stack([kernels["kernel_area"] == area for area in (1, 9, 25, 49)]),
            np.stack([kernels["dtype"] == DTYPES.index("float32"), kernels["dtype"] == DTYPES.index("other")]),
            np.log1p(widths) / 3,
            # Tensor cores and vector loads need aligned widths, and tiles waste what a width leaves over.
            *(present & (power_of_two < step) for step in (2, 4, 8, 32)),
            *(present * (1 - widths / np.maximum(np.ceil(widths / tile) * tile, 1)) * 2 for tile in (32, 64, 128)),
        ],
        dtype=np.float32,
    )
    kind = np.eye(len(KINDS), dtype=np.float32)[kernels["kind"].astype(np.intp)]
    phase = np.eye(len(PHASES), dtype=np.float32)[kernels["phase"].astype(np.intp)]
    return np.concatenate([kind, phase[:, 1:], dense.T], axis=1)


KERNEL_FEATURES = kernel_features(Columns(np.zeros((1, len(KERNEL_COLUMNS)), np.float32), KERNEL_COLUMNS)).shape[1]
