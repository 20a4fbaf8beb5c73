import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpucast.capture.ops.optimizer import without_grad_scaler


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adamw", torch.optim.AdamW),
        ("adam", torch.optim.Adam),
        ("sgd", lambda parameters, **options: torch.optim.SGD(parameters, momentum=0.9, **options)),
        ("sgd-plain", torch.optim.SGD),
    ],
)
def test_optimizer_nodes_are_those_of_a_real_multi_tensor_step(name, build):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "foreach" in func.__name__ and args[0][0].dim():  # step counters stay on the host
                calls.append(
                    (
                        str(func.overloadpacket),
                        len({id(a[0]) for a in args if isinstance(a, list) and torch.is_tensor(a[0])}),
                    )
                )
            return func(*args, **(kwargs or {}))

    model, x, calls = nn.Linear(4, 4), torch.rand(2, 4), []
    optimizer = build(model.parameters(), foreach=True)
    model(x).sum().backward()
    optimizer.step()
    with Log():
        optimizer.step()
    graph = graph_of(model, x, mode="train", optimizer=name)
    assert [(k.op, k.read_bytes.fixed / 80) for k in kernels_of(graph, "optimizer")] == calls
    state = [value for each in optimizer.state.values() for value in each.values() if value.dim()]
    assert sum(s.size_bytes.fixed for s in graph.storages if s.role == "optimizer") == sum(v.nbytes for v in state)


def test_float16_autocast_has_the_pass_of_a_real_gradient_scaler():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "foreach" in func.__name__:
                calls.append((str(func.overloadpacket), sum(x.nbytes for x in args[0])))
            return func(*args, **(kwargs or {}))

    model, x, calls = nn.Linear(4, 4), torch.rand(2, 4), []
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), foreach=True)
    scaler.scale(model(x).sum()).backward()
    with Log():
        scaler.step(optimizer)

    def passes(precision, optimizer="sgd-plain"):
        graph = graph_of(model, x, mode="train", precision=precision, optimizer=optimizer)
        return [(kernel.op, kernel.written_bytes.fixed) for kernel in kernels_of(graph, "optimizer")]

    assert len(calls) == 2
    assert (passes("amp-fp16"), passes("amp-bf16"), passes("amp-fp16", "none")) == (calls, calls[1:], [])


def test_taking_the_scaler_out_gives_the_graph_of_a_loop_without_one():
    def forward(self, x):
        with torch.autocast("cuda", dtype=torch.float16):
            return self.body(x).float()

    model = Function(forward, body=nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)))
    scaled, plain = (graph_of(model, torch.rand(2, 4), mode="train", precision=name) for name in ("amp-fp16", "fp32"))
    assert len(scaled.nodes) == len(plain.nodes) + 1
    assert without_grad_scaler(scaled) == without_grad_scaler(plain) == plain
