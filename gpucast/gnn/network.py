"""The network: message passing over the graph, then a head that prices each node on a device."""

import math
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpucast.gnn.batch import Batch
from gpucast.gnn.config import Config
from gpucast.gnn.kernel_features import KERNEL_FEATURES
from gpucast.gnn.roofs import LOAD_FEATURES
from gpucast.gnn.setting_features import SOFTWARE_FEATURES, SPEC_FEATURES
from gpucast.gnn.vocabulary import Vocabulary

# Importing it calls the deprecated torch.jit.script, which is nothing that our users can act on.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from torch_geometric.nn import SimpleConv

# A hardware embedding starts with log factors on these roofs. The rest of it conditions the head.
SCALES = ("all", "compute", "tensor_cores", "issue", "memory", "launch")
# A source or a system has a log factor on each of these. A loader has none: most measured steps hide it,
# and a term for it takes the blame for slow kernels.
SYSTEM_TERMS = ("host", "device", "upload")

# For compute, waves, rows, issue, memory and launch: the least, the starting and the greatest multiple of the roof.
_BOUNDS = (
    torch.tensor(
        [(1, 1.8, 100), (0.01, 0.25, 16), (0.02, 0.4, 20), (0.1, 3, 500), (0.9, 1.25, 30), (0.4, 1.2, 20)],
        dtype=torch.float32,
        device="cpu",
    )
    .log()
    .T
)
_LAUNCH_MS = 0.002
_DISPATCH_MS = 0.012
_VIEW_MS = 0.002
_STEP_MS = 0.02
_PAGEABLE_BYTES_PER_MS = 8e6


class Times(NamedTuple):
    step_ms: Tensor  # [S]
    device_ms: Tensor  # [S]
    host_ms: Tensor  # [S]
    host_share: Tensor  # [S]
    pair_device_ms: Tensor  # [P], for one of the merged nodes
    pair_host_ms: Tensor  # [P]
    pair_roofs_ms: Tensor  # [6, P]: compute, waves, rows, issue, memory, launch


class Gather(SimpleConv):
    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """This would leave a generated module in the temporary folder, once for every process."""


class Network(nn.Module):
    """Step time as bounded departures from each node's roofs.

    node    h_i = f(x_i, mean of x_j over producers, mean of x_j over consumers)
    device  d_i = |(a_r * roof_r)_r|_2 + launch,   a = bounded(head(h_i, load_i, hardware, software))
    step    t   = |(sum of d_i, sum of host_i)|_p
    """

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        width, head_width = config.width, config.head_width
        self.read_kernel = nn.Linear(KERNEL_FEATURES, width)
        self.op_terms = _terms(len(vocabulary.ops), width)
        self.refine_kernel = nn.Linear(width, width)
        self.gather = Gather(aggr="mean")
        self.send = nn.Linear(width, width, bias=False)
        self.combine = nn.Linear(2 * width, width)
        self.to_head = nn.Linear(width, head_width)
        self.to_host = nn.Linear(width, 1)

        # Linear in the spec sheet, because a few dozen GPUs cannot pin down anything freer.
        embedding_width = len(SCALES) + config.hardware_width
        self.read_spec = nn.Linear(SPEC_FEATURES, embedding_width, bias=False)
        # A design adds to its ancestors' terms, so one never measured starts as its parent.
        self.read_ancestry = nn.Linear(len(vocabulary.designs), embedding_width, bias=False)
        self.device_terms = _terms(len(vocabulary.devices), embedding_width)
        self.source_terms = _terms(len(vocabulary.sources), len(SYSTEM_TERMS))
        self.system_terms = _terms(len(vocabulary.systems), len(SYSTEM_TERMS))

        self.read_load = nn.Linear(LOAD_FEATURES, head_width, bias=False)
        self.read_setting = nn.Linear(config.hardware_width + SOFTWARE_FEATURES, head_width, bias=False)
        self.hidden = nn.Linear(head_width, head_width)
        self.out = nn.Linear(head_width, _BOUNDS.shape[1] + 1)
        # Log factors on the host's time: always, with autograd, compiled, per view, and the overlap's sharpness.
        self.host_terms = nn.Parameter(torch.tensor([0.0, 0.2, -0.3, 0.0, 0.0]))
        # Training starts from the plain roofline.
        for layer in (self.out, self.to_host, self.read_spec, self.read_ancestry):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def embed_nodes(self, batch: Batch) -> Tensor:
        """[N, width]. This sees neither the batch size nor the device."""
        op = batch.kernel_op * self._keep(len(batch.kernel_op), self.config.op_dropout)
        kernel = F.silu(self.read_kernel(batch.kernel_features) + self.op_terms(op))
        kernel = kernel + F.silu(self.refine_kernel(kernel))
        size = (len(kernel), len(batch.node_kernel))
        messages = zip(self.send(kernel).chunk(2, dim=1), (batch.producers, batch.consumers), strict=True)
        context = torch.cat([self.gather((sent, None), edges, size=size) for sent, edges in messages], dim=1)
        context = context * self._keep(len(context), self.config.context_dropout)[:, None]
        node = kernel.index_select(0, batch.node_kernel)
        return node + F.silu(self.combine(torch.cat([node, context], dim=1)))

    def embed_hardware(self, batch: Batch) -> Tensor:
        """[S, SCALES + hardware_width]. A device never measured has the part that its spec sheet gives."""
        device, spec = batch.numbers[:, 0], batch.spec
        if self.training:
            # No spec sheet says how a CPU differs from the next one.
            hidden = ~self._keep(len(spec), self.config.device_dropout) & (batch.settings["cpu"] == 0)
            device = device * ~hidden
            spec = spec + F.pad(torch.randn_like(spec[:, :-2]), (0, 2)) * hidden[:, None] * self.config.spec_noise
        return self.read_spec(spec) + self.read_ancestry(batch.ancestry) + self.device_terms(device)

    def embed_system(self, batch: Batch) -> Tensor:
        """[S, SYSTEM_TERMS]. They are zero for a user."""
        return self.source_terms(batch.numbers[:, 1]) + self.system_terms(batch.numbers[:, 2])

    def forward(self, batch: Batch, nodes: Tensor | None = None) -> Times:
        """`nodes` is `embed_nodes(batch)`, for a caller that has it already."""
        nodes = self.embed_nodes(batch) if nodes is None else nodes
        roofs, settings, node, setting = batch.roofs, batch.settings, batch.pair_node, batch.pair_setting
        scales, hardware = self.embed_hardware(batch).split([len(SCALES), self.config.hardware_width], dim=1)
        condition = self.read_setting(torch.cat([hardware, batch.software], dim=1))
        hidden = self.to_head(nodes).index_select(0, node) + condition.index_select(0, setting)
        hidden = F.silu(torch.addmm(hidden, roofs["load"], self.read_load.weight.T))
        hidden = F.silu(self.hidden(hidden))
        # Transposed, so that each of the narrow outputs is contiguous.
        logits, kept = torch.addmm(self.out.bias[:, None], self.out.weight, hidden.T).split([_BOUNDS.shape[1], 1])

        least, start, most = _BOUNDS[:, :, None]
        multiple = least + (most - least) * torch.sigmoid(logits + torch.logit((start - least) / (most - least)))
        every, compute, tensor_cores, issue, memory, launch = scales.T.index_select(1, setting)
        compute = compute + tensor_cores * roofs["tensor_cores"]
        multiple = (multiple + every + torch.stack([compute, compute, issue, issue, memory, launch])).exp()
        # Under compile a node may vanish into its neighbour.
        remains = 1 - roofs["fused_share"] * torch.sigmoid(2 - 2 * kept[0])
        nominal_ms = [
            roofs["compute_ms"],
            roofs["wave_ms"],
            roofs["row_ms"] * remains,
            roofs["issue_ms"] * remains,
            roofs["memory_ms"] * remains,
            roofs["launches"] * remains * _LAUNCH_MS,
        ]
        roofs_ms = multiple * torch.stack(nominal_ms)
        pair_device_ms = (roofs_ms[:-1].square().sum(0) + 1e-14).sqrt() + roofs_ms[-1]

        always, autograd, compiled, view, sharpness = self.host_terms
        dispatch_ms = _DISPATCH_MS * (1.5 * torch.tanh(self.to_host(nodes)[:, 0])).exp()
        eager = 1 - settings["compile"][setting]
        # A kernel that launches many times does so from C++, at a fraction of the cost of a Python call.
        pair_host_ms = dispatch_ms.index_select(0, node) * (1 - roofs["fused_share"])
        pair_host_ms = pair_host_ms + (roofs["launches"] - 1) * 2 * _LAUNCH_MS
        pair_host_ms = pair_host_ms + batch.node_views[node] * eager * (_VIEW_MS * view.exp())

        def total(pair_ms: Tensor) -> Tensor:
            return pair_ms.new_zeros(len(batch.spec)).index_add(0, setting, pair_ms * batch.node_count[node])

        terms = self.embed_system(batch)
        host_factor, device_factor, upload_factor = terms.exp().T
        host_factor = host_factor * (always + autograd * settings["autograd"] + compiled * settings["compile"]).exp()
        input_bytes = settings["input_bytes"]
        device_ms = total(pair_device_ms) * device_factor + 1e-6
        host_ms = (total(pair_host_ms) + _STEP_MS) * host_factor
        upload_ms = settings["pageable"] * input_bytes / _PAGEABLE_BYTES_PER_MS * upload_factor
        upload_ms = upload_ms + input_bytes / settings["pinned_bytes_per_ms"]

        # The host runs ahead of the device, so a step is nearer the larger of the two than their sum.
        power = 1 + (1 - settings["serial"]) * (math.log(4) + sharpness).exp()
        log_device, log_host = device_ms.log() * power, host_ms.log() * power
        step_ms = (torch.logaddexp(log_device, log_host) / power).exp() + upload_ms
        host_share = torch.sigmoid(log_host - log_device)
        return Times(step_ms, device_ms, host_ms, host_share, pair_device_ms, pair_host_ms, roofs_ms)

    def penalty(self) -> Tensor:
        """The prior: what the spec sheet can explain is left to it, and the typical host has terms of zero."""
        hardware = 0.3 * self.read_spec.weight.square().sum() + self.read_ancestry.weight.square().sum()
        hardware = hardware + self.device_terms.weight.square().sum()
        # Hosts differ much more than two boards of one GPU do.
        spread = torch.tensor([0.05, 1.0, 0.05])
        systems, sources = self.system_terms.weight, self.source_terms.weight
        hosts = (systems.square().sum(0) + 4 * sources.square().sum(0)) @ spread
        return hardware + hosts + 0.1 * self.op_terms.weight.square().sum()

    def _keep(self, count: int, dropout: float) -> Tensor:
        return torch.rand(count) >= dropout if self.training else torch.ones(count, dtype=torch.bool)


def _terms(count: int, width: int) -> nn.Embedding:
    """Terms that start at zero, and stay so for number 0."""
    return nn.Embedding.from_pretrained(torch.zeros(count + 1, width), freeze=False, padding_idx=0)
