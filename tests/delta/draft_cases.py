"""Builds the arguments of verify, commit and the ring's upkeep, and runs each beside its reference."""

import inspect

import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import NAN, cloned, nans
from tests.support import TOLERANCE, assert_close, boundaries, ints

# The parents of three requests: a chain, a tree, and a forest. Draft 4 ends paths of 5, 3 and 3 drafts.
TREES = [[-1, 0, 1, 2, 3], [-1, 0, 0, 1, 2], [-1, -1, 1, -1, 2]]
PER_TOKEN = ("q", "k", "v", "g", "beta", "norm.z")


def verify_case(rule, parents=TREES, *, slots=None, heads=None, dtype=torch.bfloat16):
    """A dense batch. The pool has two slots more than there are requests."""
    requests, drafts = len(parents), len(parents[0])
    pooled = cases.on_pool(cases.pool(requests + 2, heads), requests, slots)
    return cases.tokens(rule, requests, drafts, heads=heads, dtype=dtype) | pooled | {"parents": ints(parents)}


def pack(case, lengths, spare=0):
    """Keeps the first drafts of each request of a dense batch, and adds `spare` tokens of NaN."""

    def cut(name, x):
        if name not in PER_TOKEN:
            return x
        rows = [row[:length] for row, length in zip(x, lengths, strict=True)]
        return torch.cat([*rows, nans(spare, *x.shape[2:], dtype=x.dtype)])

    return cases.map_named(cut, case) | {"cu_seqlens": boundaries(lengths)}


def with_snapshots(case):
    def room(pool):
        return nans(*case["parents"].shape, *pool.shape[1:], dtype=pool.dtype)

    conv = {"conv_snapshots": room(case["conv"].state)} if "conv" in case else {}
    return case | {"snapshots": room(case["state"])} | conv


def with_everything(case, cursors=(0, 2, 3)):
    return with_snapshots(cases.with_ring(cases.fused(case), 4, cursors))


def expected_drafts(case):
    """The reference's, in the dtypes of the native ones, with NaN for absent drafts."""
    d, k, g, paths, x = reference.delta_verify(**cloned(case))[1]
    for records in (d, k, g):
        records.transpose(1, 2)[paths == 0] = NAN
    if x is not None:
        x[paths == 0] = NAN
    return plait.Drafts(d.float(), k.float(), g.float(), paths, x)


def room_for(case, spare=0):
    """Drafts for a verify to reuse, with `spare` more rows than it needs, full of what it must not read."""

    def dirty(x):
        return x.new_full((len(x) + spare, *x.shape[1:]), NAN if x.is_floating_point() else -1)

    return cases.map_tensors(dirty, expected_drafts(case))


def commit_case(verify, last):
    """What follows a verify."""
    case = {name: verify[name] for name in ("state", "slots", "pad_slot", "ring") if name in verify}
    conv = {"conv_state": verify["conv"].state} if "conv" in verify else {}
    return cloned(case | conv) | {"drafts": expected_drafts(verify), "last": ints(last)}


def for_op(op, case):
    """The arguments that `op` takes."""
    return {name: value for name, value in case.items() if name in inspect.signature(op).parameters}


def speculate(ops=plait, *, last, **case):
    """A whole round on `ops`, which is plait or its reference. Returns the results of the verify."""
    out, drafts = ops.delta_verify(**case)
    ring, conv_state = case.get("ring"), case["conv"].state if "conv" in case else None
    ops.delta_commit(case["state"], drafts, last, slots=case["slots"], ring=ring, conv_state=conv_state)
    if ring is not None:
        ops.replay_advance(ring, case["slots"], drafts=drafts, last=last)
    return out, drafts


def check_verify(case):
    """The output, the drafts and the snapshots must be the reference's, and nothing else may change."""
    inputs = for_op(reference.delta_verify, case)
    before, expected = cloned(inputs), cloned(inputs)
    want, want_drafts = reference.delta_verify(**expected)
    out, drafts = plait.delta_verify(**case)
    tolerance, present = TOLERANCE[out.dtype], want_drafts.paths != 0
    assert out.dtype == case["v"].dtype
    assert_close(out, want)
    assert not out[(want == 0).all(-1)].any(), "padding must output exact zeros"
    assert drafts.paths.tolist() == want_drafts.paths.tolist()
    for records, want_records in zip(drafts[:3], want_drafts[:3], strict=True):
        assert_close(records.transpose(1, 2)[present], want_records.transpose(1, 2)[present], tolerance)
    assert drafts.x is None if want_drafts.x is None else torch.equal(drafts.x[present], want_drafts.x[present])
    cases.assert_same_effects(inputs, expected, before, tolerance)
    return out, drafts


def check_effects(op, case, tolerance=TOLERANCE[torch.float32]):
    """For the ops that return nothing. They have no 16-bit activations, so only a 16-bit pool excuses more error."""
    case = for_op(op, case)
    before, expected = cloned(case), cloned(case)
    getattr(reference, op.__name__)(**expected)
    assert op(**case) is None
    cases.assert_same_effects(case, expected, before, tolerance)


def check_any(op, case):
    return check_verify(case) if op is plait.delta_verify else check_effects(op, case)


TYPICAL = ["delta_verify", "delta_commit", "replay_advance", "replay_flush", "replay_reset"]


def typical(name, other=False):
    """An op, and a call of it with every option. The `other` call has the same shapes, and no value in common."""
    parents, slots, cursors, last = (
        (TREES[::-1], [0, 4, 2], [1, 3, 1], [0, 3, -1]) if other else (TREES, [3, 2, 1], [0, 2, 3], [1, 4, 2])
    )
    op, case = getattr(plait, name), with_everything(verify_case("kda bounded", parents, slots=slots), cursors)
    return op, case if op is plait.delta_verify else for_op(op, commit_case(case, last))
