"""Gathers, scatters and resampling, which touch the places that their indices name."""

from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import register


def _launch_gather(launcher: Launcher, table: int, picked_bytes: int) -> None:
    """A kernel reads only the rows that it picks from the slot `table`. Those picked twice come from the cache."""
    table_bytes = launcher.slots[table].touched_bytes
    # Where only the picked rows grow with the batch, the smaller of the two sizes would not be affine in it.
    outgrows = launcher.scale.carries(picked_bytes) and not launcher.scale.carries(table_bytes)
    launcher.launch(touched_bytes={table: picked_bytes if outgrows else min(table_bytes, picked_bytes)})


def _gather(launcher: Launcher) -> None:
    _launch_gather(launcher, 0, launcher.slots[launcher.writes[0]].size_bytes)


register("index unsafe_index index_select gather take embedding", "index", kernels=_gather)
register("torchvision.roi_align torchvision.roi_pool", "resample", kernels=_gather)
register("torchvision._roi_align_backward torchvision._roi_pool_backward", "resample")


def _bag(launcher: Launcher) -> None:
    """An embedding bag picks a row for each index, and writes only their sums. Sparse products are traced as one."""
    slot = int("backward" in launcher.call.name)  # after the gradient, if there is one
    table, indices = launcher.slots[slot : slot + 2]
    _launch_gather(launcher, slot, indices.numel * table.shape[1] * table.dtype.itemsize)


register("_embedding_bag _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward", "index", kernels=_bag)


def _scatter_in_place(launcher: Launcher) -> None:
    values = launcher.slots[launcher.reads[-1]]
    launcher.launch(touched_bytes={0: values.numel * launcher.slots[0].dtype.itemsize})


register(
    "index_put_ _index_put_impl_ index_add_ index_copy_ scatter_ scatter_add_ scatter_reduce_",
    "index",
    kernels=_scatter_in_place,
)
register(
    """index_put index_put_impl unsafe_index_put index_add index_copy index_fill index_reduce scatter scatter_add
    scatter_reduce put masked_select masked_scatter nonzero repeat_interleave im2col col2im unfold embedding_dense
    embedding_bag embedding_bag_dense embedding_backward""",
    "index",
)
register(
    """upsample_nearest upsample_nearest_exact upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic
    upsample_bilinear_aa upsample_bicubic_aa grid_sampler affine_grid_generator""",
    "resample",
)
