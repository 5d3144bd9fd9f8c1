"""A decoder with the layers of Llama and the sizes of SmolLM2-135M, whose KV cache is among its inputs and outputs."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LAYERS, HIDDEN = 49152, 30, 1536
HEADS, KV_HEADS, HEAD_WIDTH = 9, 3, 64
WIDTH = HEADS * HEAD_WIDTH


def normalised(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    return x * cosines + torch.cat([-x[..., HEAD_WIDTH // 2 :], x[..., : HEAD_WIDTH // 2]], -1) * sines


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, KV_HEADS * HEAD_WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, KV_HEADS * HEAD_WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(
        self, x: torch.Tensor, angles: list[torch.Tensor], keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For one token, so the heads that share their keys can stand for as many queries."""
        y = normalised(x)
        q, k, v = (linear(y).view(1, KV_HEADS, -1, HEAD_WIDTH) for linear in (self.query, self.key, self.value))
        keys = torch.cat([keys, rotated(k, *angles)], 2)
        values = torch.cat([values, v], 2)
        x = x + self.mix(functional.scaled_dot_product_attention(rotated(q, *angles), keys, values).reshape(1, WIDTH))
        y = normalised(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y)), keys, values


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, token: torch.Tensor, position: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = self.embedding(token)
        frequencies = 1e5 ** -(torch.arange(0, HEAD_WIDTH, 2, device=x.device).repeat(2) / HEAD_WIDTH)
        angles = [function(position * frequencies).to(x.dtype) for function in (torch.cos, torch.sin)]
        present = []
        for layer, keys, values in zip(self.layers, past[::2], past[1::2], strict=True):
            x, *cache = layer(x, angles, keys, values)
            present += cache
        return functional.linear(normalised(x), self.embedding.weight), *present
