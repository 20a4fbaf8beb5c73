"""The built-in operators, by family. Importing a file enters its operators in the registry."""

# ruff: noqa: F401
from gpucast.capture.ops.registry import operator_of
from gpucast.capture.ops.rules import (
    attention,
    bilinear,
    conv,
    copies,
    deformable,
    indexing,
    matmul,
    norms,
    pointwise,
    recurrent,
    reductions,
    scans,
)
