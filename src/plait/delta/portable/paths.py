"""A draft's path through its tree, as bits: bit j is set if draft j is the draft itself or an ancestor."""

import triton
import triton.language as tl

from plait.core.portable.views import View, fetch


@triton.jit
def parent_of(parents: View | None, request: tl.tensor, draft: tl.tensor) -> tl.tensor:
    """The tokens before the drafts count as a chain: -1 is the latest, -2 its parent, and so on."""
    if parents is None:
        return draft - 1
    else:
        return tl.where(draft > 0, fetch(parents, (request, draft), draft > 0), draft - 1)


@triton.jit
def trace_paths(
    parents: View | None, request: tl.tensor, drafts: tl.tensor, length: tl.tensor, ROOM: tl.constexpr
) -> tl.tuple:
    """(the paths of `drafts`, 0 from `length` on; whether every parent comes before its child)"""
    paths, ordered = (2 << drafts) - 1, True
    if parents is not None:
        paths = 1 << drafts
        for draft in tl.static_range(ROOM - 1, 0, -1):
            parent = parent_of(parents, request, tl.where(draft < length, draft, 0))
            ordered &= (parent >= -1) & (parent < draft)
            paths |= tl.where(parent >= 0, (paths >> draft & 1) << (parent.to(tl.int32) & 15), 0)
    return tl.where(drafts < length, paths, 0), ordered


@triton.jit
def accepted_path(paths: View, last: View, request: tl.tensor, room: tl.tensor) -> tl.tensor:
    draft = fetch(last, (request,), None)
    return fetch(paths, (request, draft), (draft >= 0) & (draft < room)) & ((1 << room) - 1)


@triton.jit
def count_drafts(path: tl.tensor) -> tl.tensor:
    path -= path >> 1 & 0x5555
    path = (path & 0x3333) + (path >> 2 & 0x3333)
    path = (path + (path >> 4)) & 0x0F0F
    return (path + (path >> 8)) & 31


@triton.jit
def nth_draft(path: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The drafts at `places` along a path."""
    draft = 0
    for level in tl.static_range(3, -1, -1):
        further = draft + (1 << level)
        draft = tl.where(count_drafts(path & ((1 << further) - 1)) <= places, further, draft)
    return draft
