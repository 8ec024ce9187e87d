"""A bank that knows the coming reads' score weights, and shares one pass over its frozen rows among them.

Frozen rows and weights do not change, so a read's softmax splits into the frozen rows' own mix y, with the logsumexp l
of their scores, and the prefix x with its score s:

    m = y + sigmoid(s - l) (x - y)

One pass writes y for several reads, and each then takes that one row in place of `nvb`.
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from plait.core.checks import Dims, is_int
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.residual import eager
from plait.residual.calls import MOST_PREMIXED_ROWS, PremixCall, ScoreCall
from plait.residual.checks import check_hidden, checked_call, checked_eps, checked_nvb
from plait.residual.ops import MIX

_SCORE = Op(
    "residual_score",
    ScoreCall,
    writes=("scores",),
    eager=eager.score,
    portable="plait.residual.portable.score",
    assists=True,
)
_PREMIX = Op(
    "residual_premix",
    PremixCall,
    writes=("premixed", "premixed_scores"),
    eager=eager.premix,
    portable="plait.residual.portable.premix",
    assists=True,
)


@shortcut
def score_rows(rows: Tensor, score_weights: Tensor, scores: Tensor, eps: float) -> None:
    _SCORE(ScoreCall(rows, score_weights, scores, eps))


@shortcut
def premix_rows(rows: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, hidden), reads = rows.shape, scores.shape[2]
    # Each read's scores start at a multiple of 16 bytes, so that every read runs the same kernel. There is always
    # a gap, or torch.compile would need one graph for the token counts that leave one and another for the rest.
    premixed_scores = scores.new_empty(reads, (tokens // 4 + 1) * 4)[:, :tokens]
    premixed = rows.new_empty(reads, tokens, hidden)
    _PREMIX(PremixCall(rows, scores, premixed, premixed_scores))
    return premixed, premixed_scores


@shortcut
def _read(
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None,
    premixed: Tensor | None,
    premixed_score: Tensor | None,
    addend: Tensor | None,
    prefix_out: Tensor | None,
    out: Tensor | None,
    nvb: int,
    write_prefix: bool,
    eps: float,
    norm_eps: float | None,
) -> Tensor:
    call = checked_call(
        Dims("ResidualBank.read"),
        *(prefix, bank, score_weight, norm_weight),
        nvb=nvb,
        eps=eps,
        norm_eps=norm_eps,
        addend=addend,
        prefix_out=prefix_out,
        write_prefix=write_prefix,
        out=out,
    )
    MIX(call._replace(premixed=premixed, premixed_score=premixed_score))
    return call.out


def _checked_writes(dims: Dims, writes: Iterable[int], nvb: int) -> list[int]:
    fix = "pass the numbers of the reads that start a block, such as range(0, 2 * layers, 2 * block_size)"
    if isinstance(writes, Tensor) or not isinstance(writes, Iterable):
        dims.fail(f"writes must be a sequence of ints, got {type(writes).__name__}", fix)
    numbers = list(writes)
    if not all(is_int(n) for n in numbers) or any(a >= b for a, b in pairwise([-1, *numbers, dims["reads"]])):
        dims.fail(f"writes is {numbers}, but must be rising ints below the {dims['reads']} reads of score_weights", fix)
    if nvb + len(numbers) > dims["rows"]:
        dims.fail(
            f"writes adds {len(numbers)} rows to {nvb}, but the bank has only {dims['rows']}",
            "allocate a bank with a row for every block",
        )
    return [int(n) for n in numbers]


class ResidualBank:
    """Takes a bank [tokens, rows, hidden] through one forward pass, in less traffic than a call for each read.

    `score_weights` [reads, hidden] has a row for each coming read, in order. `writes` numbers the reads that also store
    their prefix in the bank, and `nvb` counts the rows that it holds already. Neither those rows nor the weights may
    change until the last read. Up to `lookahead` reads share a pass, and each takes a row of scratch for each token.
    """

    def __init__(
        self,
        bank: Tensor,
        score_weights: Tensor,
        *,
        writes: Iterable[int] = (),
        nvb: int = 0,
        eps: float = 1e-6,
        lookahead: int = 12,
    ) -> None:
        dims = Dims("ResidualBank")
        dims.check("bank", bank, "tokens rows hidden")
        dims.check("score_weights", score_weights, "reads hidden", fix="stack every read's score weight, once")
        check_hidden(dims, "bank", bank)
        if not is_int(lookahead) or lookahead < 1:
            dims.fail(f"lookahead is {lookahead!r}, but must be an int, 1 or more", "with 1, no reads share a pass")
        self._bank, self._score_weights, self._lookahead = bank, score_weights, int(lookahead)
        self._nvb, self._eps = checked_nvb(dims, nvb, False), checked_eps(dims, "eps", eps)
        self._writes = _checked_writes(dims, writes, self._nvb)
        self._next_read = self._scored_rows = 0
        self._scores: Tensor | None = None  # [tokens, rows, reads]. A row is scored once, for all later reads
        self._ready: list[tuple[Tensor, Tensor]] = []  # y and l of the next reads

    @property
    def nvb(self) -> int:
        """The number of rows in the bank so far."""
        return self._nvb

    def read(
        self,
        prefix: Tensor,
        norm_weight: Tensor | None = None,
        *,
        norm_eps: float | None = None,
        addend: Tensor | None = None,
        prefix_out: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The next read: `attn_residual` with that read's score weight, `nvb` and `write_prefix`."""
        number = self._next_read
        if number == self._score_weights.shape[0]:
            Dims("ResidualBank.read").fail(
                f"all {number} reads of score_weights are done", "make a new ResidualBank for each forward pass"
            )
        if not self._ready:
            self._look_ahead()
        premixed, premixed_score = self._ready[0] if self._ready else (None, None)
        writes = number in self._writes
        tensors = self._bank, self._score_weights[number], norm_weight, premixed, premixed_score, addend, prefix_out
        out = _read(prefix, *tensors, out, self._nvb, writes, self._eps, norm_eps)
        self._ready, self._next_read, self._nvb = self._ready[1:], number + 1, self._nvb + writes
        return out

    def _reads_to_share(self) -> int:
        """The reads that see the present rows are cut into even groups. 0 if the next group would save nothing."""
        ends = [number + 1 for number in self._writes if number >= self._next_read]
        left = (ends[0] if ends else self._score_weights.shape[0]) - self._next_read
        groups = -(-left // self._lookahead)
        reads = -(-left // groups)
        rows_moved = (self._nvb - self._scored_rows) + self._nvb + 2 * reads
        return reads if rows_moved < self._nvb * reads and self._nvb <= MOST_PREMIXED_ROWS else 0

    def _look_ahead(self) -> None:
        if not (reads := self._reads_to_share()):
            return
        first, nvb, scored = self._next_read, self._nvb, self._scored_rows
        if self._scores is None:
            shape = *self._bank.shape[:2], self._score_weights.shape[0]
            self._scores = self._bank.new_empty(shape, dtype=torch.float32)
        if scored < nvb:
            score_rows(
                self._bank[:, scored:nvb], self._score_weights[first:], self._scores[:, scored:nvb, first:], self._eps
            )
            self._scored_rows = nvb
        premixed, scores = premix_rows(self._bank[:, :nvb], self._scores[:, :nvb, first : first + reads])
        self._ready = list(zip(premixed.unbind(), scores.unbind(), strict=True))
