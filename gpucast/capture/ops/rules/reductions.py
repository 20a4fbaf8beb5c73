"""Reductions, losses and sorts."""

from typing import Any

from gpucast.capture.ops.calls import Spec, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import register
from gpucast.capture.ops.rules.copies import resized


def _reduced_shape(
    x: Spec, dims: tuple[int, ...] | None = None, keepdim: bool = False, dtype: Any = None
) -> Spec | None:
    rank = len(x.shape)
    if not (dims and x.dtype.is_floating_point and all(-rank <= dim < rank for dim in dims)):
        return None
    gone = {dim % rank for dim in dims}
    return dense(
        [1 if dim in gone else n for dim, n in enumerate(x.shape) if keepdim or dim not in gone], dtype or x.dtype
    )


register("sum mean", "reduce", shape=_reduced_shape)
register(
    """nansum prod var std var_mean std_mean max min amax amin aminmax argmax argmin any all norm linalg_vector_norm
    logsumexp cumsum cumprod cummax cummin logcumsumexp count_nonzero histc bincount trace equal is_all_true
    is_any_true renorm""",
    "reduce",
)


def _nll_loss(launcher: Launcher) -> None:
    """The loss reads one score for each label."""
    scores, labels = launcher.slots[:2]
    launcher.launch(touched_bytes={0: labels.numel * scores.dtype.itemsize})


def _nll_loss_backward(launcher: Launcher) -> None:
    """The scores only lend their shape."""
    launcher.launch(touched_bytes={1: 0})


register("nll_loss_forward", "reduce", kernels=_nll_loss)
register("nll_loss_backward", "reduce", kernels=_nll_loss_backward)
register(
    """nll_loss mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits""",
    "reduce",
)

register("topk", "sort", kernels=resized)
register("sort kthvalue median mode unique2 unique_dim unique_consecutive torchvision.nms", "sort")
