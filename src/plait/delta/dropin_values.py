"""The checks of the drop-ins' own ops that read indices back to the host."""

from torch import Tensor

from plait.core.checks import fail
from plait.delta import values
from plait.delta.dropin_calls import DraftConvCall, RecurrentCall
from plait.delta.requests import Request, conv_requests, prefill_requests


def buffer_rows(rows: Tensor | None, requests: list[Request]) -> list[int | None]:
    """Each request's row of a buffer of snapshots or windows, or None if it stores nothing."""
    numbers = [request.number for request in requests]
    found = numbers if rows is None else rows[numbers].tolist()
    return [row if row >= 0 else None for row in found]


def _check_rows(function: str, name: str, rows: Tensor | None, buffer: Tensor, requests: list[Request]) -> None:
    owners: dict[int, Request] = {}
    for request, row in zip(requests, buffer_rows(rows, requests), strict=True):
        if row is None:
            continue
        if row >= len(buffer):
            problem = f"{name}_rows[{request.number}] is {row}, but {name}s has {len(buffer)} rows"
            fail(function, problem, "pass the whole buffer, or -1 to store nothing")
        if request.length > buffer.shape[1]:
            problem = f"request {request.number} has {request.length} tokens, but {name}s has {buffer.shape[1]} steps"
            fail(function, problem, "allocate a step for each draft")
        owner = owners.setdefault(row, request)
        if owner is not request and (owner.slot, request.slot) != (None, None):  # padding may share a spare row
            problem = f"{name}_rows[{owner.number}] and {name}_rows[{request.number}] are both {row}"
            fail(function, problem, "give each request its own")


def check_recurrent(call: RecurrentCall) -> None:
    # A ring is written by slot even if the pool is not.
    prefill = call.as_prefill()._replace(update_state=call.update_state or call.ring_v is not None)
    values.check_prefill(prefill)
    if call.snapshots is None:
        return
    requests = [request for request in prefill_requests(prefill) if request.length]
    _check_rows("delta_recurrent", "snapshot", call.snapshot_rows, call.snapshots, requests)
    if call.parents is None:
        return
    table = call.parents.tolist()
    for request, row in zip(requests, buffer_rows(call.snapshot_rows, requests), strict=True):
        if row is None:
            continue
        parents = table[request.number]
        if request.length > len(parents):
            problem = f"request {request.number} has {request.length} tokens, but parents has {len(parents)} columns"
            fail("delta_recurrent", problem, "pass one for each draft")
        for draft in range(1, request.length):
            if not 0 <= parents[draft] < draft:
                problem = f"parents[{request.number}, {draft}] is {parents[draft]}, but must be from 0 to {draft - 1}"
                fail("delta_recurrent", problem, "list each draft after its parent")


def check_draft_conv(call: DraftConvCall) -> None:
    values.check_conv(call.as_conv())
    requests = [request for request in conv_requests(call.as_conv()) if request.length and not request.skipped]
    if call.windows is not None:
        _check_rows("draft_conv", "window", call.window_rows, call.windows, requests)
    if call.accepted is not None:
        counts, most = call.accepted.tolist(), call.state.shape[2] - call.weight.shape[1] + 2
        for request in requests:
            if not 1 <= counts[request.number] <= most:
                problem = f"accepted[{request.number}] is {counts[request.number]}, but must be from 1 to {most}"
                fail("draft_conv", problem, "count the previous step's tokens that were kept, its first included")
    for name, links in (("first_child", call.first_child), ("next_sibling", call.next_sibling)):
        if links is None:
            continue
        table = links.tolist()
        for request in requests:
            for draft, link in enumerate(table[request.number]):
                if 0 <= link <= draft or link >= request.length:
                    problem = f"{name}[{request.number}, {draft}] is {link}, but must be a later draft"
                    fail("draft_conv", f"{problem} of the {request.length}", "pass -1 for none")
