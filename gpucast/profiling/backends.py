"""PyTorch's global switches that choose kernels."""

import torch


def configure_kernels(precision: str) -> None:
    """Set every switch, since a worker keeps them from one case to the next. `fp32` is PyTorch's default."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision != "fp32-strict"
