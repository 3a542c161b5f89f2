"""GPT-2 in plain torch, with the parameters' shapes and order of Hugging Face's."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from optim_gpu.torch.backward import BUCKET_BYTES


class Size(NamedTuple):
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024
    layers: int = 12

    def shrunk(self, factor: int) -> Size:
        """Divide both sides of every matrix."""
        return Size(self.width // factor, self.vocabulary // factor, self.positions // factor, self.layers)

    def scaled(self, limit: int) -> int:
        """Shrink a limit in bytes with the matrices, so that it keeps its share of the model."""
        return limit * self.width**2 // Size().width ** 2

    @property
    def bucket_bytes(self) -> int:
        return self.scaled(BUCKET_BYTES)


TINY = Size(layers=2).shrunk(24)


class Dense(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = _matrix(inputs, outputs), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 4)
        self.into_heads = nn.Sequential(nn.LayerNorm(width), Dense(width, 3 * width))
        self.out_of_heads = Dense(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), Dense(width, 4 * width), nn.GELU(), Dense(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.into_heads(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out_of_heads(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Size, tied: bool = True) -> None:
        """Every model of a size starts with the same weights."""
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.positions = _matrix(size.vocabulary, size.width), _matrix(size.positions, size.width)
        self.head = None if tied else _matrix(size.vocabulary, size.width)
        self.layers = nn.Sequential(*(Layer(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each row's next tokens."""
        given, expected = tokens[:, :-1], tokens[:, 1:]
        x = functional.embedding(given, self.embedding) + self.positions[: given.shape[1]]
        logits = functional.linear(self.norm(self.layers(x)), self.embedding if self.head is None else self.head)
        return functional.cross_entropy(logits.flatten(0, 1).float(), expected.flatten())


def random_tokens(size: Size, rows: int, length: int, device: str) -> Tensor:
    shape = rows, min(length, size.positions) + 1
    return torch.randint(size.vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(device)


def _matrix(rows: int, columns: int) -> Tensor:
    """Random numbers, which repeat in a large matrix so that it is quick to make."""
    count = rows * columns
    tile = 0.02 * torch.randn(min(count, 100_003))
    return nn.Parameter(tile.repeat(-(-count // len(tile)))[:count].view(rows, columns).clone())
