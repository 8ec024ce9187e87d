"""The parts of an online softmax that the wide and narrow kernels share. Scores are kept in base 2."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import logarithm, reciprocal
from plait.core.portable.numerics import LN_2, LOG2_E
from plait.core.portable.views import at, load
from plait.softmax.hopper.forms import Results, Scoring
from plait.softmax.hopper.jobs import WHOLE, Job, locate_rows
from plait.softmax.portable.spans import visible

_TINY = gl.constexpr(2e-38)  # the least gain, as 0 times a masked score would be NaN
_SLACK = gl.constexpr(2.0)


@gluon.jit
def seen_by_rows(job: Job, rows: gl.tensor, scoring: Scoring, F: gl.constexpr) -> gl.tuple:
    """(first, end) of the keys that each row sees."""
    position = locate_rows(job, rows, F)[0] + job.shift
    first, end = visible(position, job.key_count, scoring.left, scoring.right, F.chunk)
    return job.key_start + first, job.key_start + end


@gluon.jit
def capped(products: gl.tensor, scale: gl.tensor, scoring: Scoring) -> gl.tensor:
    """Products with any soft cap applied. Times `gain`, which is positive, they are scores."""
    if scoring.softcap is None:
        return products
    else:
        x = products * (scale / scoring.softcap)
        return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def gain(scale: gl.tensor, scoring: Scoring) -> gl.tensor:
    if scoring.softcap is None:
        return gl.maximum(scale * LOG2_E, _TINY)
    else:
        return gl.full_like(scale, gl.maximum(scoring.softcap * LOG2_E, _TINY))


@gluon.jit
def raise_top(top: gl.tensor, highest: gl.tensor) -> gl.tuple:
    """(the score that weights are taken against, what is kept of the earlier steps)

    It moves only when a score exceeds it by _SLACK, so most steps rescale nothing. More slack would cost accuracy: a
    score that stands out should become the top, as its weight of 1 is then not rounded.
    """
    new_top = gl.where(highest > top + _SLACK, highest, top)
    return new_top, gl.exp2(top - new_top)


@gluon.jit
def weigh_rows(
    job: Job,
    rows: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    with_sinks: gl.tensor,
    v_scale: gl.tensor,
    scoring: Scoring,
    F: gl.constexpr,
) -> gl.tuple:
    """(the rows' log-sum-exps, what turns their weighted sums into outputs)"""
    factor = gl.full_like(total, v_scale)
    if scoring.sinks is not None:
        sink = gl.where(with_sinks, load(scoring.sinks, (locate_rows(job, rows, F)[1],), None) * LOG2_E, -float("inf"))
        new_top = gl.maximum(top, sink)
        kept = gl.exp2(top - new_top)
        factor, total, top = factor * kept, gl.fma(total, kept, gl.exp2(sink - new_top)), new_top
    return top + logarithm(total), gl.where(total == 0, 0.0, factor * reciprocal(total))


@gluon.jit
def settle_rows(
    job: Job, rows: gl.tensor, log: gl.tensor, factor: gl.tensor, spoiled: gl.tensor, F: gl.constexpr
) -> gl.tuple:
    """(log, factor), which are those of no key for padding, and NaN if the job is spoiled."""
    used = locate_rows(job, rows, F)[0] < job.used
    log, factor = gl.where(used, log, -float("inf")), gl.where(used, factor, 0.0)
    return gl.where(spoiled, float("nan"), log), gl.where(spoiled, float("nan"), factor)


@gluon.jit
def store_logs(job: Job, rows: gl.tensor, log: gl.tensor, results: Results, F: gl.constexpr) -> None:
    token, head = locate_rows(job, rows, F)
    if job.slot != WHOLE:
        gl.store(at(results.part_logs, (job.slot, rows)), log)
    elif results.lse is not None:
        gl.store(at(results.lse, (job.row, job.start + token, head)), log * LN_2, token < job.length)
