"""Lambda's training benchmark: five kinds of network on 1 to 16 GPUs of one node, in three generations of tables."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import BERT_LARGE, bert_recipe
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Source, zoo_recipe
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link
from gpucast.models.recipe import Recipe
from gpucast.workload import Optimizer, PrecisionName, Timing, Workload


class _Benchmark(NamedTuple):
    recipe: Recipe
    optimizer: Optimizer = "adam"
    items_per_sample: int = 1  # of what its rate counts: tokens, or values of audio


def _transformer_xl(tokens: int, **sizes: float) -> _Benchmark:
    return _Benchmark(zoo_recipe("transformer_xl", tokens=tokens, **sizes), items_per_sample=tokens)


# The shapes of GNMT, Tacotron 2 and Mask R-CNN depend on their data, and NCF's rates on several GPUs are impossible.
_BENCHMARKS = {
    "resnet50": _Benchmark(Recipe(model="torchvision:resnet50", size=224), "sgd"),
    "bert_base_squad": _Benchmark(bert_recipe()),
    "bert_large_squad": _Benchmark(bert_recipe(**BERT_LARGE)),
    "ssd": _Benchmark(zoo_recipe("ssd300"), "sgd"),
    "waveglow": _Benchmark(zoo_recipe("waveglow"), items_per_sample=8000),
    # It ran LAMB, which moves about as many bytes as Adam.
    "transformerxlbase": _transformer_xl(192, layers=16, width=512, heads=8, attention_dropout=0),
    "transformerxllarge": _transformer_xl(256, layers=18, width=1024, heads=16, attention_dropout=0.2),
}
_V0_COMMIT = "2c0af45b4869fa867e0fe5dfa0416463c58238f2"

# The tables' words for a GPU, where the catalogue does not know them.
_GPUS = {
    "A100 40GB PCIe": "A100-PCIe-40GB",
    "A100 40GB SXM4": "A100-SXM4-40GB",
    "A100 80GB SXM4": "A100-SXM4-80GB",
    "H100 80GB PCIe": "H100-PCIe",
    "H100 80GB PCIe Gen5": "H100-PCIe",
    "H100 80GB SXM5": "H100-SXM",
    "H200 140GB SXM": "H200",
    "GH200 80GB": "GH200",
    "B200 192GB": "B200",
    "RTX 3080 Max-Q": "RTX-3080-Laptop",
    "RTX A40": "A40",
    "Quadro RTX 8000 V1": "Quadro-RTX-8000",
}
_AWS_MACHINES = {"p3.8xlarge": (4, "V100-SXM2-16GB"), "p3.16xlarge": (8, "V100-SXM2-16GB"), "p4d.24xlarge": (8, "A100")}
_NAME = re.compile(
    r"(?:(?P<owner>L\w+ Cloud|LambdaCloud|Dell|DellTexas|SMC|1CC|RAIDZ1) (?:— )?)?"
    r"(?:(?P<gpus>\d+)x ?)?(?P<gpu>.+?)(?P<bridge> NVLink)?"
)
_V2_NAME = re.compile(r"(?P<owner>.+)_(?P<gpus>\d+)x(?P<gpu>[A-Z]+\d+_\d+GB(?:_SXM5?|_PCIe)?)_.+")
# Named SXM, but their system files show H200 NVL cards.
_H200_NVL_OWNERS = ("ASUS", "LENNOVO", "SMC")

# v2 has no batch table. These are the batches per GPU in its run logs, for the first five of _BENCHMARKS.
_V2_BATCHES = {
    "H100": {"fp32": (640, 172, 64, 256, 32), "fp16": (1280, 320, 112, 448, 48)},
    "H200": {"fp32": (1280, 296, 96, 512, 64), "fp16": (2560, 592, 192, 896, 96)},
    "B200": {"fp32": (1664, 384, 128, 640, 88), "fp16": (3328, 768, 256, 1152, 128)},
    "LambdaOD_1x_1xGH200_96GB": {"fp32": (720, 208, 80, 272, 32), "fp16": (1360, 384, 152, 480, 48)},
}
# The logs of this row contradict the batch table.
_P3_8XLARGE_RESNET_BATCH = {"fp32": 1184, "fp16": 2384}

# Two averaged runs that differ by 1.9 times; a row that disagrees with its logs.
_V0_UNSOUND_ROWS = ("2x RTX 3090", "Quadro RTX 8000 V1")
# BERT's rate assumes that the step limit was reached, but a run also stops after two epochs.
_LARGEST_SOUND_BERT_BATCH = 1770
_V0_INFLATED_CELLS = {
    ("fp16", "bert_base_squad"): ("4x RTX 3090", "4x RTX A5000", "4x RTX A5500", "8x RTX 3090", "8x RTX A5500"),
    ("fp16", "bert_large_squad"): ("8x RTX A4000", "8x RTX A4500", "16x RTX A4000"),
    ("fp32", "bert_base_squad"): ("8x RTX 3090", "8x RTX A5500"),
}
# The launcher set NCCL_P2P_DISABLE=1 while these rows of v1 were measured.
_V1_WITHOUT_PEER_TO_PEER = re.compile(r"V100 16GB|A100|RTX 3090|RTX 4090|RTX A6000|2x RTX 6000 Ada")


class _Machine(NamedTuple):
    version: str
    row: str
    owner: str
    device: Device
    gpus: int
    bridged: bool = False


def read(files: list[PinnedFile]) -> Iterator[Measurement | LeftOut]:
    by_name = {(file.commit, file.name): file for file in files}
    for file in files:
        match = re.search(r"-throughput-(v2-)?(fp\d\d)\.csv$", file.name)
        if not match:
            continue
        version = "v2" if match[1] else "v0" if file.commit == _V0_COMMIT else "v1"
        batches = {} if match[1] else _table(by_name[file.commit, file.name.replace("throughput", "bs")])
        table = _table(file)
        machines = [_machine(version, row) for row in table]
        timed_alone = {(machine.owner, machine.device) for machine in machines if machine.gpus == 1}
        for machine in machines:
            # A rented machine that never ran on one GPU is compared with Lambda's own run of that GPU.
            if (machine.owner, machine.device) not in timed_alone and ("", machine.device) in timed_alone:
                machine = machine._replace(owner="")
            for column in filter(table[machine.row].get, _BENCHMARKS):
                batch = _global_batch(machine, match[2], column, batches)
                rate = float(table[machine.row][column])
                flaw = _flaw(machine, match[2], column, batch, rate)
                yield LeftOut(flaw) if flaw else _measurement(machine, match[2], column, batch, rate)


def _table(file: PinnedFile) -> dict[str, dict[str, str]]:
    header, *rows = csv.reader(file.path.read_text("utf-8").splitlines())
    return {row[0].replace("RTX Quadro", "Quadro RTX"): dict(zip(header, row, strict=True)) for row in rows}


def _machine(version: str, row: str) -> _Machine:
    if row in _AWS_MACHINES:
        gpus, gpu = _AWS_MACHINES[row]
        return _Machine(version, row, "AWS", find_device(gpu), gpus)
    match = (_V2_NAME if version == "v2" else _NAME).fullmatch(row)
    assert match, row  # the files are pinned by checksum
    gpu = match["gpu"].replace("_", " ")
    owner = (match["owner"] or "").replace("_ENG04", "")
    if gpu.startswith("H200") and owner in _H200_NVL_OWNERS:
        gpu = "H200-NVL"
    device = find_device(_GPUS.get(gpu, gpu))
    return _Machine(version, row, owner, device, int(match["gpus"] or 1), row.endswith("NVLink"))


def _global_batch(machine: _Machine, table: str, column: str, batches: dict[str, dict[str, str]]) -> int:
    if machine.version == "v2":
        own = (key for key in _V2_BATCHES if machine.row.startswith(key) or machine.device.name.startswith(key))
        return _V2_BATCHES[next(own, "H100")][table][list(_BENCHMARKS).index(column)] * machine.gpus
    if (machine.row, column) == ("p3.8xlarge", "resnet50"):
        return _P3_8XLARGE_RESNET_BATCH[table]
    return int(float(batches[machine.row][column]))


def _flaw(machine: _Machine, table: str, column: str, global_batch: int, rate: float) -> str | None:
    if rate == 0:
        return "failed run"
    if global_batch == 0:
        return "no batch is given"
    if machine.row.endswith("_bk"):
        return "repeats another row's host"
    if machine.version == "v0":
        if machine.row in _V0_UNSOUND_ROWS:
            return "disagrees with its logs"
        if column == "waveglow":
            return "the precision of v0's WaveGlow is not known"
        if (table, column, machine.device.name) == ("fp16", "bert_large_squad", "RTX-2080-Ti") and machine.gpus > 1:
            return "ran on one GPU by mistake"
        inflated = machine.row in _V0_INFLATED_CELLS.get((table, column), ())
    else:
        inflated = column.startswith("bert") and global_batch > _LARGEST_SOUND_BERT_BATCH
    if inflated:
        return "rate inflated by an early stop"
    return "rate too small for a whole number" if rate < 10 else None


def _measurement(machine: _Machine, table: str, column: str, global_batch: int, rate: float) -> Measurement:
    benchmark, precision = _BENCHMARKS[column], _precision(machine, table, column)
    return Measurement(
        source="lambda",
        system=" ".join(filter(None, (machine.version, machine.owner, machine.device.name))),
        recipe=benchmark.recipe,
        workload=Workload(
            batch=global_batch // machine.gpus,
            mode="train",
            precision=precision,
            optimizer=benchmark.optimizer,
            gpus=machine.gpus,
            gpus_per_node=max(machine.gpus, 8),
            link=_link(machine),
        ),
        device=machine.device,
        timing=Timing(
            torch_version=_torch_version(machine),
            upload="pageable" if column.startswith("bert") else "none",
            loader=column == "resnet50" and _reads_images(machine),
            grad_scaler=precision == "amp-fp16" or (precision == "fp16" and column != "resnet50"),
        ),
        table=f"{machine.version}-{table}",
        latency_ms=1000 * global_batch * benchmark.items_per_sample / (rate + 0.5),  # cells were cut to whole numbers
    )


def _precision(machine: _Machine, table: str, column: str) -> PrecisionName:
    if table == "fp32" or column == "waveglow":  # whose script ignores the flag that asks for fp16
        return "tf32" if machine.device.tf32_tflops else "fp32"  # the containers turn TF32 on for matmuls too
    if column == "resnet50":
        return "amp-fp16" if machine.version != "v0" or machine.device.name in ("RTX-A4000", "RTX-A4500") else "fp16"
    return "amp-fp16" if column == "ssd" else "fp16"  # the transformers run under apex O2, which casts the model


def _link(machine: _Machine) -> str | None:
    if machine.gpus == 1:
        return None
    if machine.bridged:
        return "nvlink-bridge"
    usual = find_link(None, machine.device)
    if machine.version == "v1" and usual.peer_to_peer and _V1_WITHOUT_PEER_TO_PEER.search(machine.row):
        return find_link("pcie-no-p2p", machine.device).name
    return usual.name


def _torch_version(machine: _Machine) -> str:
    if machine.version == "v0":
        # The tables do not say. 1.4 predates Ampere, and the later cards ran 1.7, 1.9 or 1.10.
        return "1.9" if machine.device.tf32_tflops else "1.4"
    if machine.version == "v1":
        if machine.row.startswith("LambdaCloud 8x H100"):
            return "2.1"
        return "1.13" if machine.owner in ("", "LambdaCloud") else "2.3"
    return {"GH200": "2.5", "H200-NVL": "2.5", "B200": "2.8"}.get(machine.device.name, "2.3")


def _reads_images(machine: _Machine) -> bool:
    if machine.version != "v0":
        return False
    own_a100 = "A100 40GB" in machine.row
    return _torch_version(machine) == "1.4" or own_a100 or machine.row.endswith(("RTX 3080", "3x RTX 3090"))


SOURCE = Source(name="lambda", repositories=("lambdal/deeplearning-benchmark",), read=read)
