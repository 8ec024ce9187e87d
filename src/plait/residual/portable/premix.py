"""Mixes a token's frozen rows for several reads, from scores that are known: y_n = sum_j softmax(s_n)_j x_j.

Columns do not interact, so a program takes a strip of one token. The floor is one read of each row, and a write of
each y. The softmax has a kernel of its own, or every thread would spend as long on it as on its columns.
"""

import torch
import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, widen
from plait.core.portable.views import View, fetch, load, loose_view, store, view
from plait.residual.calls import PremixCall

_STRIP, _WARPS = 512, 2
_LEAST_ROWS = 4
_SHARES_TILE = 1024


@kernel
def _shares_kernel(
    scores: View,
    shares: tl.tensor,
    premixed_scores: View,
    tokens: int,
    count: int,
    reads: int,
    ROWS: tl.constexpr,
    MIXES: tl.constexpr,
) -> None:
    """`shares` is [tokens * reads, ROWS], with zeros beyond the rows."""
    mix, row = tl.program_id(0).to(tl.int64) * MIXES + tl.arange(0, MIXES)[:, None], tl.arange(0, ROWS)[None, :]
    token, read = mix // reads, mix % reads
    follow_previous_kernel()
    own = load(scores, (token, row, read), (token < tokens) & (row < count))
    own = tl.where(row < count, own, -float("inf"))
    top = tl.max(own, 1, keep_dims=True)
    factors = exp(own - top)
    total = tl.sum(factors, 1, keep_dims=True)
    tl.store(shares + mix * ROWS + row, factors / total, token < tokens)
    store(premixed_scores, (read, token), top + tl.log(total), token < tokens)


@kernel
def _premix_kernel(
    rows: View,
    shares: tl.tensor,
    premixed: View,
    reads: int,
    HIDDEN: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows stay in registers, so their count is compiled in. Padded to 8, five rows take 15% longer."""
    STRIPS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // STRIPS
    columns = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < HIDDEN
    follow_previous_kernel()

    own = shares + token.to(tl.int64) * reads * ROWS
    frozen: tl.tuple = ()
    coming: tl.tuple = ()  # the next read's shares
    for row in tl.static_range(COUNT):
        frozen += (fetch(rows, (token, row, columns), inside),)
        coming += (tl.load(own + row),)
    frozen = [widen(x) for x in frozen]
    for read in range(reads):
        factors, coming = coming, ()
        for later in tl.static_range(COUNT):
            coming += (tl.load(own + tl.minimum(read + 1, reads - 1) * ROWS + later),)
        mix = frozen[0] * factors[0]
        for later in tl.static_range(1, COUNT):
            mix += frozen[later] * factors[later]
        store(premixed, (read, token, columns), mix, inside)


def launch(call: PremixCall) -> None:
    (tokens, count, hidden), reads, device = call.rows.shape, call.scores.shape[2], call.rows.device
    rows = padded(count, _LEAST_ROWS)
    shares, mixes = call.rows.new_empty(tokens * reads, rows, dtype=torch.float32), _SHARES_TILE // rows
    softmax = loose_view(call.scores), shares, loose_view(call.premixed_scores), tokens, count, reads
    run(_shares_kernel, (ceil_div(tokens * reads, mixes),), device, *softmax, ROWS=rows, MIXES=mixes)
    arguments = view(call.rows), shares, view(call.premixed), reads
    sizes = {"HIDDEN": hidden, "COUNT": count, "ROWS": rows, "COLUMNS": _STRIP, "num_warps": _WARPS}
    run(_premix_kernel, (tokens * ceil_div(hidden, _STRIP),), device, *arguments, **sizes)
