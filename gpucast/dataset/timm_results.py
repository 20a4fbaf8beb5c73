"""The output of timm's `benchmark.py`, published or a user's own."""

import re
from dataclasses import dataclass

from gpucast.workload import Precision

# benchmark.py turns TF32 on, for matmuls too.
PRECISIONS: dict[str, Precision] = {
    "amp": "amp-fp16",
    "amp_bfloat16": "amp-bf16",
    "amp_bf16": "amp-bf16",
    "float32": "tf32",
    "fp32": "tf32",
    "float16": "fp16",
    "fp16": "fp16",
    "bfloat16": "bf16",
    "bf16": "bf16",
}
_FILE_NAME = re.compile(
    rf"benchmark-(?:infer|train|both)-(?P<precision>{'|'.join(PRECISIONS)})-(?P<layout>nchw|nhwc)"
    r"-pt(?P<major>\d)(?P<minor>\d+)-(?:cpu|[a-z]+\d+)-(?P<device>.+?)(?P<dynamo>-dynamo)?(?: \(\d+\))?\.\w+$"
)


@dataclass(frozen=True, kw_only=True, slots=True)
class TimmRun:
    """What a file's name says, and its columns do not."""

    device: str
    precision: Precision
    channels_last: bool
    compile: bool
    torch_version: str

    @property
    def fused_attention(self) -> bool:
        return not self.torch_version.startswith("1.")


def parse_file_name(name: str) -> TimmRun | None:
    """Read a name such as `benchmark-infer-amp-nchw-pt291-cu130-5090-dynamo.csv`; None if it is not one."""
    match = _FILE_NAME.search(name.lower())
    if match is None:
        return None
    major, minor = match["major"], match["minor"]
    on_cpu = "-cpu-" in match[0]
    return TimmRun(
        device=match["device"],
        precision="fp32" if on_cpu and PRECISIONS[match["precision"]] == "tf32" else PRECISIONS[match["precision"]],
        channels_last=match["layout"] == "nhwc",
        compile=bool(match["dynamo"]),
        # pt113 is 1.13, but pt291 is 2.9.1.
        torch_version=f"{major}.{minor}" if major == "1" or len(minor) == 1 else f"{major}.{minor[:-1]}.{minor[-1]}",
    )
