"""The checked arguments of the residual ops, as every backend gets them. Tensors have any strides."""

from typing import NamedTuple

from torch import Tensor

MOST_PREMIXED_ROWS = 32  # the kernel holds them in registers


class ResidualCall(NamedTuple):
    """The frozen rows are `premixed` if there is one, or else `rows` if there are any, or else the bank's first."""

    prefix: Tensor  # [tokens, hidden]
    bank: Tensor  # [tokens, rows, hidden]
    score_weight: Tensor
    norm_weight: Tensor | None
    addend: Tensor | None
    out: Tensor
    prefix_out: Tensor | None
    nvb: int
    write_prefix: bool
    eps: float
    norm_eps: float

    # For ResidualBank: the mix of the frozen rows alone, and the logsumexp of their scores.
    premixed: Tensor | None  # [tokens, hidden]
    premixed_score: Tensor | None  # [tokens] in fp32

    # For FLA.
    rows: list[Tensor]  # each [tokens, hidden], with one stride along hidden
    score_factor: Tensor | None  # multiplies score_weight
    scale: float  # multiplies the scores
    scores: Tensor | None  # written: [frozen rows + 1, tokens] in fp32, the prefix's last

    # For the collectives. These are like prefix and out, and may be in other GPUs' memory.
    summands: list[Tensor]  # summed with the prefix in fp32, and rounded before the addend
    copies: list[Tensor]  # written like out

    @property
    def unwritten(self) -> tuple[str, ...]:
        """The fields that the op declares as mutated, but this call only reads."""
        return () if self.write_prefix else ("bank",)

    @property
    def compiled_sizes(self) -> tuple[int, ...]:
        return (self.prefix.shape[1],)

    def frozen(self) -> tuple[list[Tensor], int]:
        """(one tensor [tokens, rows, hidden], or one for each row; the number of rows to mix)"""
        if separate := self.rows if self.premixed is None else [self.premixed]:
            return [row.unsqueeze(1) for row in separate], len(separate)
        return [self.bank], self.nvb


class ScoreCall(NamedTuple):
    """Scores each row against each weight."""

    rows: Tensor  # [tokens, rows, hidden]
    score_weights: Tensor  # [reads, hidden]
    scores: Tensor  # written: [tokens, rows, reads] in fp32
    eps: float


class PremixCall(NamedTuple):
    """Mixes the same rows once for each read."""

    rows: Tensor  # [tokens, rows, hidden]
    scores: Tensor  # [tokens, rows, reads] in fp32
    premixed: Tensor  # written: [reads, tokens, hidden]
    premixed_scores: Tensor  # written: [reads, tokens] in fp32
