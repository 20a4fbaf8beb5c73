import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, kinds_of, ops_of
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from gpucast import GpucastError
from gpucast.capture.trace import tracer


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )


def test_nodes_carry_their_module_phase_and_producers():
    graph = graph_of(small_cnn(), torch.rand(2, 3, 8, 8))
    assert ops_of(graph) == ["convolution", "add_", "native_batch_norm", "relu", "mean", "addmm"]
    assert [node.module for node in graph.nodes] == ["0", "0", "1", "2", "3", "5"]
    assert [node.producers for node in graph.nodes] == [(), (0,), (1,), (2,), (3,), (4,)]
    assert graph.parameters == (8 * 27 + 8) + 16 + (8 * 5 + 5)
    assert graph.input_bytes.at(2) == 2 * 3 * 64 * 4


def test_backward_nodes_and_gradients_belong_to_their_layers():
    model = small_cnn()
    graph = graph_of(model, torch.rand(2, 3, 8, 8), mode="train")
    assert {g.parameter: g.size_bytes for g in graph.gradients} == {n: p.nbytes for n, p in model.named_parameters()}
    assert [graph.nodes[g.node].module for g in graph.gradients] == ["5", "5", "1", "1", "0", "0"]
    phases = [kernel.phase for kernel in kernels_of(graph)]
    assert phases == sorted(phases, key=["forward", "backward", "optimizer"].index)
    # The image needs no gradient.
    assert [k.gradient for k in kernels_of(graph, "backward") if k.kind == "conv"] == ["weight"]


def test_training_flops_match_pytorchs_counter():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(4 * 14 * 14, 5)
    )
    x = torch.rand(2, 3, 16, 16)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert sum(k.flops.at(2) for k in kernels_of(graph_of(model, x, mode="train"))) == counter.get_total_flops()


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    extra: dict
    repeats: int


Pair = collections.namedtuple("Pair", "first second")


def test_nested_and_non_tensor_inputs():
    def forward(self, batch, *, pair, label):
        hidden = self.embed(batch.tokens) + batch.extra["shifts"][0][:, None] + pair.second
        for _ in range(batch.repeats):
            hidden = self.mix(hidden)
        return {label: Batch(hidden, {}, 0)}

    model = Function(forward, embed=nn.Embedding(9, 4), mix=nn.Linear(4, 4))
    batch = Batch(torch.ones(3, 5, dtype=torch.long), {"shifts": [torch.rand(3, 4)]}, 2)
    keywords = {"pair": Pair(None, torch.rand(4)), "label": "out"}
    for size in (3, 7):
        graph = graph_of(model, batch, kwargs=keywords, batch=size, mode="train")
        assert graph.forward_flops(size) == 2 * (2 * size * 5 * 4 * 4)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shared_weights_count_once_and_their_work_each_time(device):
    first, second = nn.Linear(6, 6, bias=False, device=device), nn.Linear(6, 6, bias=False, device=device)
    second.weight = first.weight
    graph = graph_of(nn.Sequential(first, second, first), torch.rand(2, 6, device=device), mode="train")
    assert (graph.parameters, len(graph.gradients), graph.forward_flops(2)) == (36, 1, 3 * 2 * 2 * 36)
    assert second.weight is first.weight


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_and_every_random_state_stay_as_they_were(fails):
    outside, total = nn.Linear(4, 4), torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.cached = x
        total.add_(1)
        x = self.hidden[0](self.norm(outside(x))) + torch.randn(4) * random.random() * np.random.rand()
        if x.sum() > 1e9 or fails:
            raise ValueError("stop")
        return x

    model = Function(forward, calls=0, seen=[], norm=nn.BatchNorm1d(4), hidden=[nn.BatchNorm1d(4)]).eval()
    x = torch.rand(3, 4)
    weights, attributes, weight = copy.deepcopy(model.state_dict()), dict(vars(model)), model.norm.weight
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    zeros = torch.zeros
    if fails:
        with pytest.raises(GpucastError, match=r"ValueError: stop \(.*test_capture.py, line \d+\)"):
            graph_of(model, x, mode="train")
    else:
        graph_of(model, x, mode="train", precision="amp-bf16", scalable=True)
    assert vars(model) == attributes
    assert (model.seen, model.training, model.norm.training, model.norm.weight is weight) == ([], False, False, True)
    torch.testing.assert_close(model.state_dict(), weights)
    assert (weight.grad, outside.weight.grad, total.item(), model.hidden[0].num_batches_tracked.item()) == (
        None,
        None,
        0,
        0,
    )
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert (torch.zeros, torch.is_autocast_enabled("cuda"), "to" in vars(torch.Tensor)) == (zeros, False, False)


@pytest.mark.parametrize("device", [None, "cpu", "cuda", "cuda:1"])
def test_tensors_made_in_forward_go_to_the_models_device(device):
    def forward(self, x):
        result = torch.zeros(len(x), 4, device=device)
        result[:, :3] = x.to(device) @ self.basis * torch.tensor([1.0, 2.0, 3.0], device=device)
        return self.head(result)

    graph = graph_of(Function(forward, basis=torch.rand(5, 3), head=nn.Linear(4, 2)), torch.rand(6, 5), mode="train")
    assert (graph.forward_flops(6), graph.parameters, graph.warnings) == (2 * 6 * (15 + 8), 10, ())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrapped_modules_give_the_same_kernels(wrap):
    model, x = small_cnn(), torch.rand(2, 3, 8, 8)
    plain, wrapped = (graph_of(each, x, mode="train") for each in (model, wrap(model)))
    assert (kinds_of(wrapped), wrapped.parameters) == (kinds_of(plain), plain.parameters)
    assert all(parameter.grad is None and not parameter.is_meta for parameter in model.parameters())


def test_lazy_layers_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert graph_of(model, torch.rand(2, 7), mode="train").parameters == 7 * 3 + 3 + 6
    assert model[0].has_uninitialized_params()
    assert model(torch.rand(2, 9)).shape == (2, 3)


def test_capture_works_whatever_the_callers_grad_mode():
    with torch.inference_mode():
        graph = graph_of(nn.Linear(3, 3), torch.rand(2, 3), mode="train")
    assert len(graph.gradients) == 2


def test_frozen_layers_get_no_gradient_and_stay_in_eval_mode():
    model = small_cnn()
    model[:2].requires_grad_(False).eval()
    graph = graph_of(model, torch.rand(2, 3, 8, 8), mode="train")
    assert {gradient.parameter for gradient in graph.gradients} == {"5.weight", "5.bias"}
    assert ops_of(graph, "forward").count("add_") == 1  # the bias, and no count of batches


@pytest.mark.parametrize(
    "wrap", [lambda loss, y: loss, lambda loss, y: (y, loss), lambda loss, y: {"y": y, "loss": loss}]
)
def test_training_uses_the_models_own_loss(wrap):
    def forward(self, x):
        y = self.layer(x)
        return wrap(functional.mse_loss(y, x), y)

    ops = ops_of(graph_of(Function(forward, layer=nn.Linear(3, 3)), torch.rand(2, 3), mode="train"))
    assert "mse_loss_backward" in ops
    assert "nll_loss_forward" not in ops


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_scalable_graph_equals_a_trace_at_each_batch(mode):
    model = nn.Sequential(small_cnn()[:3], nn.Flatten(2), nn.TransformerEncoderLayer(64, 4, 32, batch_first=True))
    x = torch.rand(2, 3, 8, 8)
    general = graph_of(model, x, mode=mode, precision="amp-fp16", scalable=True)
    assert general.only_batch is None
    for batch in (3, 64):
        exact = graph_of(model, x, mode=mode, precision="amp-fp16", batch=batch)

        def costs(graph, batch=batch):
            return [
                (k.op, k.flops.at(batch), k.read_bytes.at(batch), k.written_bytes.at(batch)) for k in kernels_of(graph)
            ]

        assert costs(general) == costs(exact)
        assert [s.size_bytes.at(batch) for s in general.storages] == [s.size_bytes.fixed for s in exact.storages]


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x @ x.T,
        lambda _, x: x[: len(x) // 2] * 2,
        lambda _, x: torch.stack([row.exp() for row in x]),
        lambda _, x: torch.cat([x, x[:1]]),
        lambda _, x: x.exp() if len(x) < 100 else x.exp().exp(),
    ],
)
def test_work_that_is_not_affine_in_the_batch_gives_a_graph_for_one_batch(function):
    assert graph_of(Function(function), torch.rand(6, 4), scalable=True).only_batch == 6


def test_a_list_of_images_is_a_batch():
    model = Function(lambda self, images: self.conv(torch.stack(images)), conv=nn.Conv2d(3, 1, 1))
    images = [torch.rand(3, 4, 4), torch.rand(3, 4, 4)]
    assert graph_of(model, images, scalable=True).only_batch == 2
    assert graph_of(model, images, batch=5).forward_flops(5) == 2 * 5 * 3 * 16


def test_half_weights_under_fp32_and_copies_to_the_host_are_pointed_out():
    model = Function(lambda self, x: self.layer(x).cpu(), layer=nn.Linear(3, 3).half())
    first, second = graph_of(model, torch.rand(2, 3).half()).warnings
    assert "float16 weights" in first
    assert "to the host" in second


def test_a_model_that_never_ends_is_stopped(monkeypatch):
    def forward(_, x):
        while True:
            try:
                x = x + 1
            except Exception:
                continue

    monkeypatch.setattr(tracer, "MAX_OPERATORS", 500)
    with pytest.raises(GpucastError, match=r"more than 500 operators.*test_capture.py"):
        graph_of(Function(forward), torch.rand(2))


@pytest.mark.parametrize(
    ("module", "x", "mode", "message"),
    [
        (nn.Linear(3, 3), torch.rand(2, 4), "infer", r"input \(2x4\).*cannot be multiplied"),
        (nn.Conv2d(3, 3, 5), torch.rand(1, 3, 4, 4), "infer", "too small"),
        (nn.ReLU(), torch.rand(2), "train", "cannot be trained"),
        (nn.Identity(), torch.rand(2), "infer", "no operator"),
        (nn.ReLU(), torch.eye(2).to_sparse(), "infer", "sparse"),
    ],
)
def test_errors_name_the_cause(module, x, mode, message):
    with pytest.raises(GpucastError, match=message):
        graph_of(module, x, mode=mode)
