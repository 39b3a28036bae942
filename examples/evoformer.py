"""AlphaFold 2's Evoformer and extra-MSA blocks in plain PyTorch (Jumper et al. 2021, algorithms 6 to 19).

torchtailor chunk examples/evoformer.py:build --seq 512 --budget 2GiB

An MSA is (batch, sequences, residues, width), and a pair representation (batch, residues, residues, width).
No layer starts at zero, as some do in the paper, so that every one of them shows in the output.
"""

import torch
from torch import Tensor, nn

HIDDEN = -1e9


def mask_bias(mask: Tensor) -> Tensor:
    return (1 - mask) * HIDDEN


class SharedDropout(nn.Module):
    """One mask for all the entries along `dim`."""

    def __init__(self, rate: float, dim: int) -> None:
        super().__init__()
        self.dropout, self.dim = nn.Dropout(rate), dim

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = list(x.shape)
        shape[self.dim] = 1
        return x * self.dropout(x.new_ones(shape))


class GatedAttention(nn.Module):
    """Along the last dimension but one. Biases broadcast to (..., heads, queries, keys)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.gate, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, *biases: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for project in (self.query, self.key, self.value)
        )
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        for bias in biases:
            scores = scores + bias
        mixed = (scores.softmax(-1) @ value).transpose(-2, -3).flatten(-2)
        return self.out(mixed * self.gate(x).sigmoid())


class RowAttention(nn.Module):
    def __init__(self, msa_width: int, pair_width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.pair_norm = nn.LayerNorm(msa_width), nn.LayerNorm(pair_width)
        self.pair_bias = nn.Linear(pair_width, heads, bias=False)
        self.attention = GatedAttention(msa_width, heads)

    def forward(self, msa: Tensor, pair: Tensor, mask: Tensor) -> Tensor:
        bias = self.pair_bias(self.pair_norm(pair)).movedim(-1, -3).unsqueeze(-4)
        return self.attention(self.norm(msa), mask_bias(mask)[..., None, None, :], bias)


class ColumnAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), GatedAttention(width, heads)

    def forward(self, msa: Tensor, mask: Tensor) -> Tensor:
        columns = self.norm(msa.transpose(-2, -3))
        return self.attention(columns, mask_bias(mask.mT)[..., None, None, :]).transpose(-2, -3)


class GlobalColumnAttention(nn.Module):
    """Each column asks with the mean of its queries, and all heads share one key and one value."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key, self.value = (nn.Linear(width, width // heads, bias=False) for _ in range(2))
        self.gate, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, msa: Tensor, mask: Tensor) -> Tensor:
        columns, mask = self.norm(msa.transpose(-2, -3)), mask.mT
        mean = (columns * mask[..., None]).sum(-2) / (mask.sum(-1, keepdim=True) + 1e-10)
        query = self.query(mean).unflatten(-1, (self.heads, -1))
        scores = (query * query.shape[-1] ** -0.5) @ self.key(columns).mT + mask_bias(mask)[..., None, :]
        mixed = (scores.softmax(-1) @ self.value(columns)).flatten(-2)
        return self.out(self.gate(columns).sigmoid() * mixed.unsqueeze(-2)).transpose(-2, -3)


class Transition(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )


class OuterProductMean(nn.Module):
    def __init__(self, msa_width: int, pair_width: int) -> None:
        super().__init__()
        hidden = pair_width // 4
        self.norm = nn.LayerNorm(msa_width)
        self.left, self.right = nn.Linear(msa_width, hidden), nn.Linear(msa_width, hidden)
        self.out = nn.Linear(hidden * hidden, pair_width)

    def forward(self, msa: Tensor, mask: Tensor) -> Tensor:
        msa = self.norm(msa)
        left, right = self.left(msa) * mask[..., None], self.right(msa) * mask[..., None]
        outer = torch.einsum("bsic,bsjd->bijcd", left, right)
        return self.out(outer.flatten(-2)) / ((mask.mT @ mask)[..., None] + 1e-3)


class TriangleMultiplication(nn.Module):
    def __init__(self, width: int, outgoing: bool) -> None:
        super().__init__()
        self.equation = "bikc,bjkc->bijc" if outgoing else "bkic,bkjc->bijc"
        self.norm, self.out_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.left, self.left_gate, self.right, self.right_gate, self.gate, self.out = (
            nn.Linear(width, width) for _ in range(6)
        )

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        pair, mask = self.norm(pair), mask[..., None]
        left = self.left_gate(pair).sigmoid() * self.left(pair) * mask
        right = self.right_gate(pair).sigmoid() * self.right(pair) * mask
        return self.out(self.out_norm(torch.einsum(self.equation, left, right))) * self.gate(pair).sigmoid()


class TriangleAttention(nn.Module):
    def __init__(self, width: int, heads: int, starting: bool) -> None:
        super().__init__()
        self.starting, self.norm = starting, nn.LayerNorm(width)
        self.bias, self.attention = nn.Linear(width, heads, bias=False), GatedAttention(width, heads)

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        if not self.starting:
            pair, mask = pair.transpose(-2, -3), mask.mT
        pair = self.norm(pair)
        bias = self.bias(pair).movedim(-1, -3).unsqueeze(-4)
        update = self.attention(pair, mask_bias(mask)[..., None, None, :], bias)
        return update if self.starting else update.transpose(-2, -3)


class EvoformerBlock(nn.Module):
    def __init__(self, msa_width: int = 256, pair_width: int = 128) -> None:
        super().__init__()
        self.row_attention = RowAttention(msa_width, pair_width, heads=8)
        self.column_attention: nn.Module = ColumnAttention(msa_width, heads=8)
        self.msa_transition = Transition(msa_width)
        self.outer_product = OuterProductMean(msa_width, pair_width)
        self.outgoing, self.incoming = (TriangleMultiplication(pair_width, way) for way in (True, False))
        self.starting, self.ending = (TriangleAttention(pair_width, 4, way) for way in (True, False))
        self.pair_transition = Transition(pair_width)
        self.msa_dropout = SharedDropout(0.15, dim=-3)
        self.row_dropout, self.column_dropout = SharedDropout(0.25, dim=-3), SharedDropout(0.25, dim=-2)

    def forward(
        self, msa: Tensor, pair: Tensor, msa_mask: Tensor, pair_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        msa = msa + self.msa_dropout(self.row_attention(msa, pair, msa_mask))
        msa = msa + self.column_attention(msa, msa_mask)
        msa = msa + self.msa_transition(msa)
        pair = pair + self.outer_product(msa, msa_mask)
        pair = pair + self.row_dropout(self.outgoing(pair, pair_mask))
        pair = pair + self.row_dropout(self.incoming(pair, pair_mask))
        pair = pair + self.row_dropout(self.starting(pair, pair_mask))
        pair = pair + self.column_dropout(self.ending(pair, pair_mask))
        return msa, pair + self.pair_transition(pair)


class ExtraMsaBlock(EvoformerBlock):
    """For alignments of thousands of sequences, whose columns are too long for full attention."""

    def __init__(self, msa_width: int = 256, pair_width: int = 128) -> None:
        super().__init__(msa_width, pair_width)
        self.column_attention = GlobalColumnAttention(msa_width, heads=8)


class EvoformerStack(nn.Module):
    def __init__(self, blocks: int = 48, msa_width: int = 256, pair_width: int = 128) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(EvoformerBlock(msa_width, pair_width) for _ in range(blocks))
        self.single = nn.Linear(msa_width, 3 * pair_width)

    def forward(
        self, msa: Tensor, pair: Tensor, msa_mask: Tensor, pair_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        for block in self.blocks:
            msa, pair = block(msa, pair, msa_mask, pair_mask)
        return msa, pair, self.single(msa[:, 0])


def inputs(
    residues: int, sequences: int = 32, msa_width: int = 256, pair_width: int = 128, batch: int = 1
) -> dict[str, Tensor]:
    """Random inputs for any of the three models. The last residue is padding."""
    present = (torch.arange(residues) < residues - 1).float().expand(batch, -1)
    return {
        "msa": torch.randn(batch, sequences, residues, msa_width),
        "pair": torch.randn(batch, residues, residues, pair_width),
        "msa_mask": present[:, None].repeat(1, sequences, 1),
        "pair_mask": present[:, :, None] * present[:, None, :],
    }


def build(batch: int = 1, seq: int = 256) -> tuple[EvoformerStack, dict[str, Tensor]]:
    """The stack of 48 blocks, and inputs of `seq` residues."""
    return EvoformerStack(), inputs(seq, sequences=128, batch=batch)
