from gpucast.dataset.measurement import Measurement
from gpucast.dataset.pairing import single_gpu_ms
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


def row(latency_ms, system="a", gpu="A100", **workload):
    return Measurement(
        source="mine",
        system=system,
        recipe=Recipe(model="resnet50"),
        workload=Workload(**{"batch": 8, "mode": "train", **workload}),
        device=find_device(gpu),
        latency_ms=latency_ms,
    )


def test_pairs_with_the_median_of_the_same_system_and_batch():
    alone = [row(10), row(11), row(30), row(None), row(99, system="b"), row(77, batch=16)]
    several = [
        row(50, gpus=16, gpus_per_node=4, link="pcie4", network="ethernet-10g"),
        row(50, gpus=2, strategy="dp", system="b"),
        row(50, gpus=2, batch=4),
        row(50, gpus=2, precision="amp-bf16"),
        row(50, gpus=2, gpu="H100"),
    ]
    assert single_gpu_ms(several + alone)[:5] == [11, 99, None, None, None]
