"""The public functions that a server needs around a ReplaySSM ring."""

from torch import Tensor

from plait.core.checks import INDICES, Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta import checks, fields, samples, values
from plait.delta.calls import CommitCall, CursorCall
from plait.delta.eager import commit, cursors
from plait.delta.options import Drafts, ReplayRing

_FLUSH = Op(
    "replay_flush",
    CommitCall,
    writes=("state",),
    check_values=values.check_commit,
    eager=commit.launch,
    portable="plait.delta.portable.commit",
    hopper="plait.delta.hopper.commit",
    samples=samples.commits_like,
)
_ADVANCE, _RESET = (
    Op(
        name,
        CursorCall,
        writes=("ring_cursor",),
        check_values=values.check_cursors,
        eager=cursors.launch,
        portable="plait.delta.portable.cursors",
    )
    for name in ("replay_advance", "replay_reset")
)


def _check_chosen(dims: Dims, ring: ReplayRing, slots: Tensor, pad_slot: int, flags: bool) -> tuple[fields.Fields, int]:
    """(the ring's fields, `pad_slot`). Without `flags`, `ring.flush` plays no part, and may be another batch's."""
    checks.check_type(dims, "ring", ring, ReplayRing, "d, k, g, cursor")
    dims.check("slots", slots, "requests", INDICES)
    flat = fields.ring_fields(dims, ring if flags else ReplayRing(*ring[:4], None, ring.per_request), None)
    return flat, checks.check_slots(dims, ring.d, slots, None, pad_slot)


def _cursor_call(
    dims: Dims, ring: ReplayRing, slots: Tensor, pad_slot: int, reset: bool, last: Tensor | None, paths: Tensor | None
) -> CursorCall:
    flat, pad_slot = _check_chosen(dims, ring, slots, pad_slot, flags=not reset)
    cursor = (ring.cursor, flat["ring_flush"], flat["ring_per_request"])
    return CursorCall(*cursor, slots, last, paths, reset, dims["L"], dims["slots"], pad_slot)


@shortcut
def replay_advance(
    ring: ReplayRing, slots: Tensor, *, drafts: Drafts | None = None, last: Tensor | None = None, pad_slot: int = -1
) -> None:
    """Moves the cursors of `slots` past a `delta_decode`, or with `drafts` and `last` past a `delta_commit`.

    A cursor goes to 0 if the step flushed. Call this once for all the layers that share `ring.cursor`, after the last.
    """
    dims = Dims("replay_advance")
    if (drafts is None) != (last is None):
        dims.fail(
            "only one of drafts and last is given", "pass both after delta_commit, and neither after delta_decode"
        )
    if drafts is not None:
        fields.check_drafts(dims, drafts, "requests", None)
    dims.optional("last", last, "requests", INDICES)
    _ADVANCE(_cursor_call(dims, ring, slots, pad_slot, False, last, None if drafts is None else drafts.paths))


@shortcut
def replay_flush(state: Tensor, ring: ReplayRing, slots: Tensor, *, pad_slot: int = -1) -> None:
    """Folds the live records of `slots` into the pool, which then holds their true states.

    Call `replay_reset` once every layer that shares `ring.cursor` is flushed, or the records would count twice.
    """
    dims = Dims("replay_flush")
    flat, pad_slot = _check_chosen(dims, ring, slots, pad_slot, flags=False)
    checks.check_states(dims, "state", state, "slots")
    _FLUSH(
        CommitCall(
            state=state,
            slots=slots,
            last=None,
            **fields.drafts_fields(None),
            **flat,
            conv_state=None,
            snapshots=None,
            conv_snapshots=None,
            pad_slot=pad_slot,
        )
    )


@shortcut
def replay_reset(ring: ReplayRing, slots: Tensor, *, pad_slot: int = -1) -> None:
    """Drops the records of `slots`, by setting their cursors to 0: after a flush, or when a slot changes owner."""
    _RESET(_cursor_call(Dims("replay_reset"), ring, slots, pad_slot, True, None, None))
