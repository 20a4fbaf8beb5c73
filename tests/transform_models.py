"""A decoder as a user might write it, with functions where transformers has classes, and checks of edited graphs."""

from functools import cache

import torch
from graph_helpers import graph_of
from torch import nn
from torch.nn import functional

from gpucast.graph.lifetimes import Lifetimes

HIDDEN, HEADS, TOKENS, VOCABULARY = 128, 4, 24, 1000
BLOCK_WEIGHTS = (4 + 3 * 2) * HIDDEN**2


def rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Module):
    def __init__(self, explicit):
        super().__init__()
        self.explicit = explicit
        self.first, self.second = (nn.Parameter(torch.ones(HIDDEN)) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(HIDDEN, 2 * HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)

    def forward(self, x, cos, sin, mask):
        normed = rms(x, self.first)
        q, k, v = (layer(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = turned(q, cos, sin), turned(k, cos, sin)
        if self.explicit:
            mixed = (q @ k.mT * 0.1).masked_fill(mask, -1e4).float().softmax(-1).to(v.dtype) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = rms(x, self.second)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, explicit):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.blocks = nn.ModuleList(Block(explicit) for _ in range(2))
        for name in ("cos", "sin"):
            self.register_buffer(name, torch.rand(TOKENS, HIDDEN // HEADS))
        self.register_buffer("mask", torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin, self.mask)
        logits = self.head(x)
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten()) if self.training else logits


@cache
def decoder_graph(explicit=False, scalable=True, **workload):
    tokens = torch.zeros(2, TOKENS, dtype=torch.long)
    return graph_of(Decoder(explicit), tokens, scalable=scalable, **{"mode": "train", "precision": "bf16", **workload})


def role_bytes(graph, role, batch=1):
    return sum(storage.size_bytes.at(batch) for storage in graph.storages if storage.role == role)


def saved_bytes(graph, batch):
    return role_bytes(graph, "activation", batch)


def peak_bytes(graph, batch):
    return Lifetimes(graph).peak(batch).allocated_bytes


def check_consistent(graph):
    assert all(producer < index for index, node in enumerate(graph.nodes) for producer in node.producers)
    assert {node.kernel for node in graph.nodes} == set(range(len(graph.kernels)))
    assert all(0 <= storage.born <= storage.dies < len(graph.nodes) for storage in graph.storages)
    assert all(graph.kernels[graph.nodes[each.node].kernel].phase == "backward" for each in graph.gradients)
