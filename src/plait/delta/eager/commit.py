"""Commit, and the two jobs that share its call: flushing rings, and filling a verify's snapshots."""

from torch import Tensor

from plait.delta.calls import CommitCall
from plait.delta.eager.batches import groups, indices, store_rows
from plait.delta.eager.layer import shifted
from plait.delta.eager.records import Records, accepted, keep, on_path, records_in, replayed, true_states
from plait.delta.requests import Request, slot_requests


def _commit(call: CommitCall, group: list[Request], drafts: Records, paths: Tensor, last: Tensor) -> None:
    numbers = indices([request.number for request in group], paths)
    taken = accepted(paths[numbers], last[numbers])
    keep(call, group, true_states(call, group), drafts.rows(numbers), taken)
    if call.conv_state is not None and call.drafts_x is not None:
        slots = indices([request.slot for request in group], paths)
        store_rows(call.conv_state, slots.tolist(), shifted(call.conv_state[slots], call.drafts_x[numbers], taken))


def _take_snapshots(call: CommitCall, group: list[Request], drafts: Records, paths: Tensor, snapshots: Tensor) -> None:
    numbers = indices([request.number for request in group], paths)
    slots = indices([request.slot for request in group], paths)
    states, records = true_states(call, group), drafts.rows(numbers)
    for draft, bits in enumerate(paths[numbers].T):
        taken = on_path(bits, paths.shape[1])
        rows = [request.number if path else None for request, path in zip(group, bits.tolist(), strict=True)]
        store_rows(snapshots[:, draft], rows, replayed(states, records, taken))
        if call.conv_snapshots is not None and call.conv_state is not None and call.drafts_x is not None:
            windows = shifted(call.conv_state[slots], call.drafts_x[numbers], taken)
            store_rows(call.conv_snapshots[:, draft], rows, windows)


def launch(call: CommitCall) -> None:
    drafts, paths = records_in(call.drafts_d, call.drafts_k, call.drafts_g), call.drafts_paths
    working = [request for request in slot_requests(call) if not request.skipped]
    if paths is not None and call.snapshots is not None:
        has_drafts = paths.any(1).tolist()  # nothing has checked the slot of a request without any
        working = [request for request in working if has_drafts[request.number]]
    for group in groups(working, call.state.shape[1:].numel()):
        if drafts is None or paths is None:
            store_rows(call.state, [request.slot for request in group], true_states(call, group))
        elif call.snapshots is not None:
            _take_snapshots(call, group, drafts, paths, call.snapshots)
        elif call.last is not None:
            _commit(call, group, drafts, paths, call.last)
