"""Moves a ring's cursors."""

from plait.delta.calls import CursorCall
from plait.delta.eager.batches import indices
from plait.delta.eager.records import accepted, cursors_of, flushes
from plait.delta.requests import cursor_place, slot_requests


def launch(call: CursorCall) -> None:
    cursor, group = call.ring_cursor, [request for request in slot_requests(call) if not request.skipped]
    places = indices([cursor_place(call, request) for request in group], cursor)
    if call.reset:
        cursor[places] = 0
        return
    ends = cursors_of(call, group, cursor)
    if call.drafts_paths is None or call.last is None:
        ends += 1
    else:
        ends += accepted(call.drafts_paths, call.last).sum(1)[indices([request.number for request in group], cursor)]
    cursor[places] = ends.masked_fill(flushes(call, group, ends, call.records), 0).to(cursor.dtype)
