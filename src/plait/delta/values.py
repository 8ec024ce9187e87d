"""The checks of the delta-rule ops that read boundaries, slots and cursors back to the host."""

from torch import Tensor

from plait.core.checks import fail
from plait.delta.calls import SNAPSHOT_TOKENS, ConvCall, DecodeCall, PrefillCall
from plait.delta.requests import Request, conv_requests, decode_requests, prefill_requests


def _check_slots(function: str, requests: list[Request], state: Tensor | None, written: bool = True) -> None:
    owners: dict[int, int] = {}
    for request in requests:
        number, slot = request.number, request.slot
        if state is None or slot is None:
            continue
        if slot >= len(state):
            fail(
                function,
                f"slots[{number}] is {slot}, but state has {len(state)} slots",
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


def check_prefill(call: PrefillCall) -> None:
    requests = prefill_requests(call)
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
    _check_slots("delta_prefill", users, call.state, written=call.update_state)


def check_decode(call: DecodeCall) -> None:
    requests = decode_requests(call)
    _check_slots("delta_decode", requests, call.state)
    if call.ring_cursor is None or call.ring_d is None:
        return
    records = call.ring_d.shape[2]
    for request, cursor in zip(requests, call.ring_cursor.tolist(), strict=True):
        if not request.skipped and not 0 <= cursor < records:
            fail(
                "delta_decode",
                f"ring.cursor[{request.number}] is {cursor}, but a ring of {records} needs 0 to {records - 1}",
                f"a step at {records - 1} flushes, and the cursor then goes back to 0",
            )


def check_conv(call: ConvCall) -> None:
    _check_slots("causal_conv", [request for request in conv_requests(call) if request.length], call.state)
