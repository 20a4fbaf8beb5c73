"""A prediction leaves the caller's module, inputs and process as they were."""

import collections
import dataclasses
import functools
import gc
import logging
import random
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from graph_helpers import Function, graph_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from waiting import HANG_S

import gpucast
from gpucast.capture.trace.undisturbed import undisturbed

WIDTH = 8
GPUS = ["t4", "l4", "a100", "h100", "h200", "b200", "rtx4090", "v100"]
FEATURES = {}


def process_state():
    owners = torch, torch.Tensor, torch.cuda, torch.random, torch.autocast, torch.inference_mode, nn.Module
    owners += random, np.random, warnings, logging, logging.Logger
    return {
        "random": (torch.get_rng_state().tolist(), torch.initial_seed(), random.getstate(), str(np.random.get_state())),
        "logging": (logging.root.manager.disable, list(logging.root.handlers), list(warnings.filters)),
        "modes": (gc.isenabled(), torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.ones(1).device),
        "functions": [{name: f for name, f in vars(owner).items() if callable(f)} for owner in owners],
        "types": (type(torch.cuda), torch.cuda.FloatTensor),
    }


def contents(value, parents=()):
    """All that can be reached from `value`: each object's identity, and each tensor's numbers and gradient."""
    if isinstance(value, torch.Tensor):
        return id(value), value.device, value.tolist(), value.grad, value.requires_grad, value._version
    if isinstance(value, (np.ndarray, random.Random)):
        return value.tolist() if isinstance(value, np.ndarray) else value.getstate()
    if isinstance(value, (int, float, str, type, type(None))) or id(value) in parents:
        return value if isinstance(value, (int, float, str)) else id(value)
    parts = list(getattr(value, "__dict__", {}).items())
    if isinstance(value, dict):
        parts += value.items()
    elif isinstance(value, (list, tuple, set, collections.deque)):
        parts += enumerate(value)
    parts += enumerate(cell.cell_contents for cell in getattr(value, "__closure__", None) or ())
    parts += [(name, getattr(value, name)) for name in ("__self__", "args", "item") if hasattr(value, name)]
    return id(value), [(name, contents(part, (*parents, id(value)))) for name, part in parts]


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


class Box:
    def __init__(self, item):
        self.item, self.itself = item, self


Pair = collections.namedtuple("Pair", "item other")
CONTAINERS = [
    lambda item: [item],
    lambda item: (item, "label"),
    lambda item: {0: item},
    lambda item: collections.deque([item], maxlen=3),
    lambda item: collections.defaultdict(list, {0: item}),
    lambda item: collections.UserDict({0: item}),
    lambda item: types.SimpleNamespace(item=item),
    lambda item: Pair(item, np.zeros(2)),
    Slotted,
    Box,
]


def take_out(value):
    """The tensor inside, leaving a mark on each container that can take one."""
    while not isinstance(value, torch.Tensor):
        outer, value = value, value.item if hasattr(value, "item") else value[0]
        if isinstance(outer, Pair):
            outer.other[0] += 1
        elif hasattr(outer, "item"):
            outer.item = None
        elif not isinstance(outer, tuple):
            outer[0] = None
    return value.mul_(2)


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.history, self.dice = [], random.Random(1)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        self.history.append(x)
        self.total += x.detach().mean(0)
        self.register_forward_hook(lambda *_: None)
        return super().forward(x) * self.dice.random()


def noisy(_, x):
    torch.manual_seed(5)
    np.random.seed(5)
    warnings.simplefilter("always")
    warnings.warn("from the model", stacklevel=1)
    logging.warning("from the model")
    host_noise = torch.normal(0, 1, (WIDTH,)).to(x) * torch.rand([]).item()
    return x + host_noise + torch.randn_like(x).max().item() * random.random() * np.random.rand()


def hooked():
    layer, outputs, box = nn.Linear(WIDTH, WIDTH), [], Box(None)
    layer.register_forward_hook(lambda _, __, y: outputs.append(layer.weight.sum() * y))
    layer.register_forward_pre_hook(functools.partial(lambda box, _, args: setattr(box, "item", args), box))
    layer.register_forward_hook(lambda _, __, y: FEATURES.update(last=y))
    return layer


def unregistered():
    norm = nn.BatchNorm1d(WIDTH)
    return Function(lambda self, x: self.bound(self.listed[0](x)), listed=[nn.Linear(WIDTH, WIDTH)], bound=norm.forward)


LAYERS = [
    lambda: nn.BatchNorm1d(WIDTH),
    nn.Dropout,
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=nn.Linear(WIDTH, WIDTH)),
    lambda: Function(lambda self, x: self.gru(x[:, None])[0][:, 0], gru=nn.GRU(WIDTH, WIDTH, batch_first=True)),
    lambda: Function(noisy),
    Stateful,
    hooked,
    unregistered,
]


def random_case(seed):
    dice = random.Random(seed)
    body = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(build() for build in dice.sample(LAYERS, 4)))
    value = torch.rand(dice.randint(2, 5), WIDTH)
    for wrap in dice.sample(CONTAINERS, 3):
        value = wrap(value)
    options = {"mode": dice.choice(["infer", "train"]), "precision": dice.choice(["fp32", "amp-bf16", "fp16"])}
    model = Function(lambda self, value: self.body(take_out(value)), body=body).train(dice.random() < 0.5)
    return model, (value,), options


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Libraries add to torch and to the warning filters when they are first imported."""
    gpucast.predict(nn.Sequential(*(build() for build in LAYERS)), args=(torch.rand(2, WIDTH),), gpu="t4", mode="train")


@pytest.mark.parametrize("seed", range(12))
def test_module_inputs_and_process_are_unchanged_from_one_thread_and_from_eight(seed):
    model, args, options = random_case(seed)
    before = contents((model, args, FEATURES))[1], process_state()

    def predict(gpu):
        return gpucast.predict(model, args=args, gpu=gpu, **options)

    serial = list(map(predict, GPUS))
    assert (contents((model, args, FEATURES))[1], process_state()) == before
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predict, GPUS)) == serial
    assert (contents((model, args, FEATURES))[1], process_state()) == before


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_leaves_everything_as_it_was(phase):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, args, _ = random_case(0)
    register = model.body.register_forward_hook if phase == "forward" else model.body.register_full_backward_hook
    register(interrupt)
    before = contents((model, args))[1], process_state()
    with pytest.raises(KeyboardInterrupt):
        gpucast.predict(model, args=args, gpu="a100", mode="train", precision="amp-fp16")
    assert (contents((model, args))[1], process_state()) == before


def test_another_thread_works_as_usual_in_the_middle_of_a_trace(caplog):
    layer, x = nn.Linear(WIDTH, WIDTH), torch.rand(2, WIDTH)
    paused, resume = threading.Event(), threading.Event()

    def forward(self, x):
        noisy(self, x)
        paused.set()
        assert resume.wait(HANG_S)
        return self.layer(x)

    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seeded():
        return torch.manual_seed(1), random.seed(1), np.random.seed(1)

    seeded()
    output, expected = layer(x), [draws(), draws()]
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("always")
        tracing = pool.submit(graph_of, Function(forward, layer=layer), x)
        try:
            assert paused.wait(HANG_S)
            seeded()
            first = draws()
            assert torch.equal(layer(x), output)
            assert not torch.zeros(1).is_meta
            warnings.warn("mine", stacklevel=1)
            logging.getLogger("user").warning("mine")
        finally:
            resume.set()
        tracing.result()
    assert [first, draws()] == expected
    assert [str(each.message) for each in caught] == caplog.messages == ["mine"]


def test_a_hook_and_a_method_share_a_global_that_the_caller_never_sees():
    class Tapped(nn.Linear):
        def forward(self, x):
            self.inner(x)
            return super().forward(FEATURES["last"])

    model = Tapped(WIDTH, 2)
    model.inner = hooked()
    assert graph_of(model, torch.rand(3, WIDTH), mode="train").forward_flops(3) == 2 * 3 * WIDTH * (WIDTH + 2)
    assert not FEATURES


def test_hooks_that_a_first_pass_installs_are_not_left_behind():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model, ids = transformers.BertModel(transformers.BertConfig(**sizes)).eval(), torch.ones(2, 16, dtype=torch.long)
    gpucast.predict(model, args=(ids,), kwargs={"output_hidden_states": True}, gpu="a100")
    assert len(model(ids, output_hidden_states=True).hidden_states) == 3


def test_what_a_model_holds_but_never_uses_takes_no_memory():
    model, x = nn.Linear(WIDTH, WIDTH), torch.rand(2, WIDTH)
    plain = graph_of(model, x, mode="train")
    bystander = nn.Linear(99, 99)
    model.register_forward_hook(lambda *_: bystander and None)
    assert graph_of(model, x, mode="train") == plain


def test_the_callers_modes_neither_change_the_graph_nor_see_the_trace():
    model, x = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), torch.rand(2, 3, WIDTH)
    plain = [graph_of(model, x, mode=mode) for mode in ("infer", "train")]
    with torch.device("meta"), torch.autograd.set_detect_anomaly(True), FlopCounterMode(display=False) as counter:
        assert [graph_of(model, x, mode=mode) for mode in ("infer", "train")] == plain
        assert (torch.ones(1).is_meta, torch.is_anomaly_enabled(), counter.get_total_flops()) == (True, True, 0)


def test_nothing_keeps_the_module_or_its_inputs_alive():
    model, x = nn.Sequential(Stateful(), hooked()), torch.rand(2, WIDTH)
    gpucast.predict(model, args=(x,), gpu="a100", mode="train")
    references = weakref.ref(model), weakref.ref(x)
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_draws_inside_undisturbed_repeat_and_follow_a_seed():
    def draws():
        with undisturbed():
            first = [nn.Linear(2, 2).weight.tolist(), torch.randperm(9).tolist(), torch.randint(99, (3,)).tolist()]
            torch.manual_seed(7)
            return first, random.random(), np.random.rand(), torch.randn(3).tolist()

    before = process_state()
    assert draws() == draws()
    assert draws()[-1] == torch.randn(3, generator=torch.Generator().manual_seed(7)).tolist()
    assert process_state() == before
