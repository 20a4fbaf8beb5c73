"""Graphs on disk, as compressed JSON. An unreadable entry is a miss, and an unwritable one is skipped."""

import contextlib
import json
import zlib
from itertools import product
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, check_version
from gpucast.graph.backend import Backend
from gpucast.graph.ir import Affine, Conv, Experts, Gemm, Gradient, Graph, Kernel, Node, Operand, Storage
from gpucast.io.files import cache_dir, write_atomically
from gpucast.workload import Workload

VERSION = 2  # adds Kernel.experts, Node.recomputed, and of Graph only_backends, compiled, model_class, size, seq_len
_FUSION = {None: "", False: "-unfused", True: "-fused"}


def names_of(key: str, graph: Graph) -> list[str]:
    """The names to keep `graph` under, in any cache. `key` stands for the model and the keywords of any trace."""
    ending = f"{graph.only_batch or 'any'}{_FUSION[graph.only_fused_kernels]}"
    return [f"{key}-{backend}-{ending}" for backend in graph.only_backends or ["any"]]


def names_for(key: str, workload: Workload, backend: Backend) -> list[str]:
    """The names that a graph which holds for `workload` and serves `backend` may have been kept under."""
    choices = product((None, workload.fused_kernels), ("any", workload.batch), ("any", backend.name))
    return [f"{key}-{name}-{size}{_FUSION[fused]}" for fused, size, name in choices]


def load(name: str) -> Graph | None:
    try:
        return decode(_path(name).read_bytes())
    except (OSError, GpucastError):
        return None


def store(name: str, graph: Graph) -> None:
    with contextlib.suppress(GpucastError, OSError):
        write_atomically(_path(name), encode(graph))


def _path(name: str) -> Path:
    return cache_dir() / "graphs" / name[:2] / f"{name}.json.z"


def encode(graph: Graph) -> bytes:
    return zlib.compress(json.dumps({"version": VERSION, **vars(graph)}, separators=(",", ":")).encode(), level=1)


def decode(content: bytes) -> Graph:
    """Return the graph that `encode` stored. zlib's checksum catches a damaged file."""
    try:
        fields = json.loads(zlib.decompress(content))
        check_version(fields["version"], VERSION, "The graph")
        backends = fields.get("only_backends")
        return Graph(
            kernels=tuple(_kernel(*each) for each in fields["kernels"]),
            nodes=tuple(
                Node(kernel, module, tuple(producers), *rest) for kernel, module, producers, *rest in fields["nodes"]
            ),
            storages=tuple(Storage(Affine(*size), *rest) for size, *rest in fields["storages"]),
            gradients=tuple(Gradient(*each) for each in fields["gradients"]),
            parameters=fields["parameters"],
            input_bytes=Affine(*fields["input_bytes"]),
            only_batch=fields["only_batch"],
            only_backends=backends and tuple(backends),
            only_fused_kernels=fields.get("only_fused_kernels"),
            **{flag: fields.get(flag, False) for flag in ("compiled", "checkpointed", "eager_attention")},
            model_class=fields.get("model_class"),
            size=fields.get("size"),
            seq_len=fields.get("seq_len"),
            warnings=tuple(fields["warnings"]),
        )
    except (zlib.error, ValueError, KeyError, TypeError) as error:
        raise GpucastError("The graph is damaged.") from error


def _kernel(*values: Any) -> Kernel:
    raw: Any = Kernel(*values)
    return raw._replace(
        inputs=tuple(Operand(tuple(shape), *rest) for shape, *rest in raw.inputs),
        outputs=tuple(Operand(tuple(shape), *rest) for shape, *rest in raw.outputs),
        flops=Affine(*raw.flops),
        read_bytes=Affine(*raw.read_bytes),
        written_bytes=Affine(*raw.written_bytes),
        gemm=raw.gemm and Gemm(*(Affine(*each) for each in raw.gemm)),
        conv=raw.conv and Conv(*raw.conv),
        experts=raw.experts and Experts(*raw.experts),
    )
