"""PyTorch's own count of what one rank of FSDP allocates, on fake tensors and a fake process group."""

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def tracked_peak(make_model, blocks_of, loss_of, shape, gpus, passes=1, no_sync=False):
    """The bytes by kind at the peak of a second step, in bf16 over float32 shards, with multi-tensor AdamW.

    With `no_sync`, only the last pass reduces its gradients, as under transformers' Trainer.
    """
    dist.init_process_group("fake", rank=0, world_size=gpus, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (gpus,))
        with FakeTensorMode(allow_non_fake_inputs=True):
            model, tokens = make_model(), torch.zeros(shape, dtype=torch.long)
            for module in (*blocks_of(model), model):
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            # The first step makes the state. It is not tracked, because DTensor works out its shapes on whole tensors.
            loss_of(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker = FSDPMemTracker(model, optimizer)
            tracker.track_inputs((tokens,))
            with tracker:
                for number in range(passes):
                    model.set_requires_gradient_sync(number == passes - 1 or not no_sync)
                    loss_of(model, tokens).backward()
                    tracker.reset_mod_stats()
                optimizer.step()
        (peak,) = tracker.get_tracker_snapshot("peak").values()
        return {getattr(kind, "value", kind): size for kind, size in peak.items()}
    finally:
        dist.destroy_process_group()
