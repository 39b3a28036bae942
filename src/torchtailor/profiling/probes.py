"""Small workloads for calibration. Between them they launch every common kind of kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Convolutions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_unit(3, width, 3, stride=2),
            nn.MaxPool2d(3, 2, 1),
            *_unit(width, width, 3),
            *_unit(width, 2 * width, 1, activation=nn.Hardswish),
            *_unit(2 * width, 2 * width, 3, groups=2 * width),
            *_unit(2 * width, 2 * width, 5, stride=2, groups=2 * width),
            *_unit(2 * width, 4 * width, 1),
            nn.GroupNorm(4, 4 * width),
            *_unit(4 * width, 2 * width, 3, activation=nn.SiLU),
            *_unit(2 * width, 4 * width, 3, stride=2),
            *_unit(4 * width, 16 * width, 1),
            *_unit(16 * width, 16 * width, 5, groups=16 * width),
            *_unit(16 * width, 4 * width, 1),
            nn.Upsample(scale_factor=2),
            nn.AvgPool2d(2),
        )

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.layers(images)
        return (features * features.mean((2, 3), keepdim=True).sigmoid() + features).mean()


def _unit(
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.ReLU,
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), activation()]


class _Transformer(nn.Module):
    """Attention both fused and spelt out, and both the usual kinds of norm and MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 1)
        self.embedding, self.norm = nn.Embedding(4 * width, width), nn.LayerNorm(width)
        self.projections, self.mixing = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.head = nn.Linear(width, 4 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        hidden = hidden + functional.dropout(self._attend(self.norm(hidden)), 0.1, self.training)
        scaled = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)
        gate, value = (half.contiguous() for half in self.up(scaled).chunk(2, -1))
        hidden = hidden + self.down(functional.silu(gate) * functional.gelu(value) + value.pow(3).tanh())
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())

    def _attend(self, hidden: Tensor) -> Tensor:
        query, key, value = self.projections(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        fused = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        rotated = torch.cat([-part for part in query.chunk(2, -1)[::-1]], -1)
        scores = rotated @ key.mT / 8
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        spelt = scores.masked_fill(future, -1e4).softmax(-1) @ value
        mixed: Tensor = self.mixing((fused + spelt).transpose(1, 2).flatten(2))
        return mixed


class _Sequences(nn.Module):
    """A recurrent layer, and the sorting and indexing of a router."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        with torch.autocast(steps.device.type, enabled=False):
            rows: Tensor = self.lstm(steps)[0].flatten(0, 1)
        order = rows[:, 0].argsort()
        return rows.index_add(0, order, rows[order].exp()).topk(2).values.sum()


@dataclass(frozen=True)
class Probe:
    model: nn.Module
    source: Tensor

    def steps(self, autocast: torch.dtype | None) -> tuple[Callable[[], None], Callable[[], None]]:
        """Inference, and a training step. The weights stay as they are, so every run does the same work."""
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0)

        def infer() -> None:
            with torch.no_grad():
                self._loss(autocast, training=False)

        def train() -> None:
            self._loss(autocast, training=True).backward()
            optimizer.step()
            optimizer.zero_grad()

        return infer, train

    def _loss(self, autocast: torch.dtype | None, *, training: bool) -> Tensor:
        if self.model.training != training:
            self.model.train(training)
        with torch.autocast(self.source.device.type, autocast, enabled=autocast is not None):
            loss: Tensor = self.model(self.source)
        return loss


def convolutions(width: int, batch: int) -> Probe:
    """`width` is the transformer's. The other probes grow with it."""
    side = min(2 * width // 3, 160)
    return Probe(_Convolutions(max(side // 24, 1) * 8), torch.randn(2 * batch, 3, side, side))


def transformer(width: int, batch: int) -> Probe:
    return Probe(_Transformer(width), torch.randint(width, (batch, width)))


def sequences(width: int, batch: int) -> Probe:
    return Probe(_Sequences(width), torch.randn(max(width // 8, 2), 8 * batch, width))


PROBES = (convolutions, transformer, sequences)
