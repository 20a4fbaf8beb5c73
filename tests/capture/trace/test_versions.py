import re
from pathlib import Path

import pytest
import torch
from graph_helpers import Function, graph_of
from torch import nn

import gpucast
from gpucast import GpucastError

PRIVATE_NAME = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-zA-Z]|\._schema\b")


def test_one_module_names_the_private_parts_of_torch():
    def names_one(path):
        return PRIVATE_NAME.search(path.read_text().replace("aten._", ""))

    package = Path(gpucast.__file__).parent
    assert [path.name for path in package.rglob("*.py") if names_one(path)] == ["torch_private.py"]


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.1+cu126")
    with pytest.raises(GpucastError, match=r"needs torch 2\.9 or later, and this is 2\.8\.1"):
        graph_of(nn.Linear(2, 2), torch.rand(1, 2))


def test_a_missing_private_name_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(GpucastError, match=f"torch {re.escape(torch.__version__)}.*The model is not at fault"):
        graph_of(nn.Linear(2, 2), torch.rand(1, 2), mode="train")


def test_a_model_written_for_another_torch_is_told_so():
    with pytest.raises(GpucastError, match=r"something that torch 2\.\d+\S* lacks.*of_the_future"):
        graph_of(Function(lambda _, x: torch.of_the_future(x)), torch.rand(1, 2))
