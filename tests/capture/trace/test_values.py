from queue import SimpleQueue

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, kinds_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gpucast import GpucastError
from gpucast.capture.trace.values import RANDOM_WARNING, ROUTING_WARNING, TOO_LARGE_WARNING, VALUES_WARNING


def drained(queue):
    return [queue.get() for _ in range(queue.qsize())]


@pytest.mark.parametrize(("value", "layers"), [(1.0, 2), (-1.0, 1)])
def test_a_branch_follows_the_real_weights_and_inputs(value, layers):
    def forward(self, x):
        hidden = self.layer(x)
        return self.layer(hidden) if hidden.sum() > 0 else hidden

    model = Function(forward, layer=nn.Linear(4, 4, bias=False))
    nn.init.ones_(model.layer.weight)
    graph = graph_of(model, torch.full((2, 4), value), mode="train", scalable=True)
    assert (graph.forward_flops(9), graph.only_batch, graph.warnings) == (layers * 2 * 9 * 16, None, (VALUES_WARNING,))


def test_a_mask_selects_as_many_rows_as_it_really_does():
    model = Function(lambda self, x, keep: self.layer(x[keep]), layer=nn.Linear(4, 3))
    keep = torch.tensor([True, False, True, True, False])
    assert graph_of(model, torch.rand(5, 4), keep, mode="train").forward_flops(5) == 2 * 3 * 12


def test_constants_need_no_warning():
    def forward(self, x):
        sizes = (torch.arange(3, device=x.device) + torch.tensor([1, 1, 1], device=x.device)).tolist()
        return self.layer(x[:, : sum(sizes)])

    graph = graph_of(Function(forward, layer=nn.Linear(6, 2)), torch.rand(2, 9), scalable=True)
    assert (graph.warnings, graph.only_batch) == ((), None)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("+*vsrd"), st.integers(0, 9), st.integers(0, 9)), max_size=14))
def test_reads_give_what_a_real_run_gives_through_views_and_in_place_changes(program):
    def forward(self, x):
        tensors = [x * 1, x + 1]
        for step, a, b in program:
            first, second = tensors[a % len(tensors)], tensors[b % len(tensors)]
            if step == "+":
                tensors.append(first + second)
            elif step == "*":
                first.mul_(-2)
            elif step == "v":
                first[1:, b % 3] = second.sum()
            elif step == "s":
                tensors += [each.float() for each in first.sort(dim=1, stable=True)]
            elif step == "r":
                seen.put(first.tolist())
            elif len(tensors) > 1:
                del tensors[a % len(tensors)]
        seen.put([each.sum().item() for each in tensors])

    x, seen = torch.tensor([[3.0, 1, 2], [0, 5, -4]]), SimpleQueue()  # a list would be copied
    forward(None, x)
    expected = drained(seen)
    graph_of(Function(forward), x)
    assert drained(seen) == expected


def test_values_pass_through_kernels_that_the_cpu_lacks():
    def forward(self, x):
        hidden = self.encoder(self.lstm(x)[0])
        seen.put(hidden[:, 0, 0].cpu().numpy().copy())
        return hidden

    parts = {
        "lstm": nn.LSTM(4, 16, batch_first=True),
        "encoder": nn.TransformerEncoderLayer(16, 2, 8, batch_first=True),
    }
    model, x, seen = Function(forward, **parts).eval(), torch.rand(3, 5, 4), SimpleQueue()
    with torch.no_grad():
        model(x)
    graph_of(model, x)
    graph_of(model, x, precision="amp-fp16")
    real, traced, halved = drained(seen)
    assert traced == pytest.approx(real, abs=1e-4)
    assert halved == pytest.approx(real, abs=2e-2)


def test_meta_weights_are_made_up_with_a_warning():
    model = Function(lambda self, x: x * self.layer(x).max().item(), layer=nn.Linear(4, 4, device="meta"))
    assert RANDOM_WARNING in graph_of(model, torch.rand(2, 4)).warnings


def test_layers_too_large_to_run_give_random_results_with_a_warning():
    model = Function(lambda self, x: x * self.layer(x).max().item(), layer=nn.Linear(2**16, 2**16, device="meta"))
    graph = graph_of(model, torch.rand(1, 2**16))
    assert (graph.forward_flops(1), graph.warnings) == (2 * 2**32, (TOO_LARGE_WARNING,))


def test_tensors_too_large_to_hold_are_refused_at_the_line_that_reads():
    def forward(self, x):
        return x * self.layer.weight.max().item()

    model = Function(forward, layer=nn.Linear(2**16, 2**16, device="meta"))
    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(GpucastError, match=rf"too large.*test_values.py, line {line}\)"):
        graph_of(model, torch.rand(1, 2**16))


def test_experts_without_weights_get_equal_shares():
    def forward(self, x):
        chosen = self.gate(x).softmax(-1).topk(2).indices
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, _ = torch.where(chosen == index)
            result.index_add_(0, rows, expert(x[rows]))
        return result

    with torch.device("meta"):
        experts = nn.ModuleList(nn.Linear(2**15, 2**15) for _ in range(4))
        graph = graph_of(
            Function(forward, gate=nn.Linear(2**15, 4), experts=experts), torch.rand(12, 2**15), mode="train"
        )
    assert graph.warnings == (ROUTING_WARNING,)
    assert [k.gemm.m.fixed for k in kernels_of(graph, "forward") if k.kind == "matmul"] == [12, 6, 6, 6, 6]
    assert kinds_of(graph, "backward")["matmul"] >= 4
