"""The checks of the delta-rule ops that read boundaries, slots and cursors back to the host."""

from collections.abc import Sized

from torch import Tensor

from plait.core.checks import fail
from plait.delta.calls import (
    MAX_DRAFTS,
    SNAPSHOT_TOKENS,
    CommitCall,
    ConvCall,
    CursorCall,
    DecodeCall,
    PrefillCall,
    VerifyCall,
)
from plait.delta.requests import (
    Request,
    RingCall,
    conv_requests,
    cursor_place,
    decode_requests,
    prefill_requests,
    slot_requests,
    verify_requests,
)


def check_slots(
    function: str, requests: list[Request], pool: Sized | None, written: bool = True, name: str = "state"
) -> None:
    owners: dict[int, int] = {}
    for request in requests:
        number, slot = request.number, request.slot
        if pool is None or slot is None:
            continue
        if slot >= len(pool):
            fail(
                function,
                f"slots[{number}] is {slot}, but {name} has {len(pool)} slots",
                "pass the whole pool, and mark padding with -1 or pad_slot",
            )
        if written and owners.setdefault(slot, number) != number:
            fail(
                function,
                f"slots[{owners[slot]}] and slots[{number}] are both {slot}, but each request writes its slot",
                f"give each its own, or pass pad_slot={slot} if that marks padding",
            )


def check_chunk_rows(chunk_states: Tensor, chunks: int) -> None:
    if chunk_states.shape[0] < chunks:
        fail(
            "delta_prefill",
            f"chunk_states has {chunk_states.shape[0]} rows, but the requests have {chunks} chunks",
            "(tokens + 63 * requests) // 64 rows are always enough",
        )


def _check_decay(function: str, call: PrefillCall | DecodeCall | VerifyCall, requests: list[Request]) -> None:
    """Padding may hold anything, so this refuses only a g that has nothing but factors."""
    if call.raw_gate or not any(request.length and not request.skipped for request in requests):
        return
    if ((call.g > 0) & (call.g <= 1)).all():
        fail(
            function,
            "g is from 0 to 1 throughout, but must be the log of the decay, which is 0 or less",
            "pass g.log(), or a gate with a raw projection",
        )


def check_prefill(call: PrefillCall) -> None:
    requests = prefill_requests(call)
    _check_decay("delta_prefill", call, requests)
    if call.chunk_states is not None:
        check_chunk_rows(call.chunk_states, sum(request.chunks for request in requests))
    snapshots = [-1] * len(requests) if call.snapshot_chunk is None else call.snapshot_chunk.tolist()
    for request, chunk in zip(requests, snapshots, strict=True):
        if not request.skipped and chunk * SNAPSHOT_TOKENS > request.length:
            fail(
                "delta_prefill",
                f"snapshot.chunk[{request.number}] is {chunk}, which needs {chunk * SNAPSHOT_TOKENS} tokens, "
                f"but the request has {request.length}",
                "count chunks from the request's first token in this call, or pass -1 for no snapshot",
            )
    # An empty request looks at its slot only to take a snapshot of it.
    users = [request for request in requests if request.length or snapshots[request.number] >= 0]
    check_slots("delta_prefill", users, call.state, written=call.update_state)


def _check_cursors(function: str, call: RingCall, requests: list[Request], records: int) -> None:
    if call.ring_cursor is None:
        return
    cursors = call.ring_cursor.tolist()
    for place in [cursor_place(call, request) for request in requests if not request.skipped]:
        if not 0 <= cursors[place] < records:
            fail(
                function,
                f"ring.cursor[{place}] is {cursors[place]}, but a ring of {records} needs 0 to {records - 1}",
                "move it with replay_advance, and call replay_reset when a slot gets a new owner",
            )


def _check_pool(
    function: str, call: DecodeCall | VerifyCall | CommitCall, requests: list[Request], written: bool = True
) -> None:
    check_slots(function, requests, call.state, written)
    if call.ring_d is not None:
        _check_cursors(function, call, requests, call.ring_d.shape[2])


def _check_last(function: str, call: CommitCall | CursorCall, requests: list[Request]) -> None:
    if call.last is None or call.drafts_paths is None:
        return
    for request, last, paths in zip(requests, call.last.tolist(), call.drafts_paths.tolist(), strict=True):
        if request.skipped or last == -1:
            continue
        fix = "it is the index of the last accepted draft within its request, not a count, and -1 accepts none"
        if not 0 <= last < len(paths):
            fail(function, f"last[{request.number}] is {last}, but must be from -1 to {len(paths) - 1}", fix)
        if not paths[last]:
            fail(function, f"last[{request.number}] is {last}, but delta_verify ran no such draft of that request", fix)


def check_decode(call: DecodeCall) -> None:
    requests = decode_requests(call)
    _check_decay("delta_decode", call, requests)
    _check_pool("delta_decode", call, requests)


def check_verify(call: VerifyCall) -> None:
    requests = [request for request in verify_requests(call) if request.length and not request.skipped]
    _check_decay("delta_verify", call, requests)
    _check_pool("delta_verify", call, requests, written=False)
    room, parents = call.drafts_paths.shape[1], None if call.parents is None else call.parents.tolist()
    for request in requests:
        if request.length > room:
            fail(
                "delta_verify",
                f"request {request.number} has {request.length} drafts, but there is room for {room}",
                f"give parents, snapshots and drafts an entry for each draft, and verify at most {MAX_DRAFTS}",
            )
        for draft, parent in enumerate([] if parents is None else parents[request.number][: request.length]):
            if draft and not -1 <= parent < draft:
                fail(
                    "delta_verify",
                    f"parents[{request.number}, {draft}] is {parent}, but must be from -1 to {draft - 1}",
                    "count drafts within their request, put each after its parent, and give a root -1",
                )


def check_commit(call: CommitCall) -> None:
    function, requests = "replay_flush" if call.drafts_paths is None else "delta_commit", slot_requests(call)
    _check_pool(function, call, requests)
    _check_last(function, call, requests)


def check_cursors(call: CursorCall) -> None:
    function, requests = "replay_reset" if call.reset else "replay_advance", slot_requests(call)
    check_slots(function, requests, range(call.pool_size), written=not call.reset, name="ring")
    if not call.reset:
        _check_cursors(function, call, requests, call.records)
        _check_last(function, call, requests)


def check_conv(call: ConvCall) -> None:
    check_slots("causal_conv", [request for request in conv_requests(call) if request.length], call.state)
