"""The convolution over a step's drafts, with a window for each draft. Only the drop-ins call it."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.core.checks import INDICES, Dims
from plait.core.op import Op
from plait.delta import checks, dropin_values
from plait.delta.dropin_calls import DraftConvCall
from plait.delta.eager import draft_conv as eager

_DRAFT_CONV = Op(
    "draft_conv",
    DraftConvCall,
    writes=("out", "state", "windows", "parents"),
    check_values=dropin_values.check_draft_conv,
    eager=eager.launch,
    portable="plait.delta.portable.draft_conv",
)


class Windows(NamedTuple):
    """The last width - 1 inputs up to token t of request n go to `inputs[rows[n], t]`, unless that row is negative.

    Without `rows`, request n has row n. A chain's windows may overlap in memory wherever they hold the same input.
    """

    inputs: Tensor
    rows: Tensor | None


class Tree(NamedTuple):
    """Each is [requests, tokens]. A link leads to a later token, or is negative. `parents` is written.

    The root, and any token that no link reaches, gets the parent 0.
    """

    first_child: Tensor
    next_sibling: Tensor
    parents: Tensor | None


def draft_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    slots: Tensor | None,
    silu: bool,
    pad_slot: int,
    accepted: Tensor | None,
    windows: Windows | None,
    tree: Tree | None,
) -> Tensor:
    """`causal_conv` on x [requests, tokens, channels]. In a tree, a token's earlier inputs are its ancestors.

    The history is the first width - 1 inputs of a slot, and the last ones of x replace it, whatever the tree. With
    `accepted`, it starts at input `accepted[n] - 1`, and the slot is left with all but the oldest of it and all of x.
    """
    dims = Dims("draft_conv")
    dims.check("x", x, "requests tokens channels")
    dims.check("weight", weight, "channels width")
    checks.check_not_empty(dims, "weight", "width")
    dims.optional("bias", bias, "channels")
    checks.check_conv_state(dims, "state", state)
    checks.check_history(dims, "state")
    pad_slot = checks.check_slots(dims, state, slots, None, pad_slot)
    dims.optional("accepted", accepted, "requests", INDICES)
    if accepted is not None and dims["history"] < dims["width"] + dims["tokens"] - 2:
        problem = f"state holds {dims['history']} inputs, but with accepted it must hold width + tokens - 2"
        dims.fail(problem, f"make its last axis at least {dims['width'] + dims['tokens'] - 2} long")
    if windows is not None:
        _check_windows(dims, windows)
    if tree is not None:
        dims.check("first_child", tree.first_child, "requests tokens", INDICES)
        dims.check("next_sibling", tree.next_sibling, "requests tokens", INDICES)
        dims.optional("parents", tree.parents, "requests tokens", INDICES)

    out = torch.empty_like(x)
    _DRAFT_CONV(
        DraftConvCall(
            x=x,
            weight=weight,
            bias=bias,
            out=out,
            state=state,
            slots=slots,
            accepted=accepted,
            windows=None if windows is None else windows.inputs,
            window_rows=None if windows is None else windows.rows,
            first_child=None if tree is None else tree.first_child,
            next_sibling=None if tree is None else tree.next_sibling,
            parents=None if tree is None else tree.parents,
            silu=silu,
            pad_slot=pad_slot,
        )
    )
    return out


def _check_windows(dims: Dims, windows: Windows) -> None:
    dims.bind("width-1", dims["width"] - 1, "weight")
    dims.check("windows", windows.inputs, "rows steps channels width-1")
    dims.optional("window_rows", windows.rows, "requests", INDICES)
    if windows.rows is None and dims["rows"] < dims["requests"]:
        problem = f"windows has {dims['rows']} rows, but there are {dims['requests']} requests"
        dims.fail(problem, "pass a larger buffer, or window_rows")
    if dims["steps"] < dims["tokens"]:
        problem = f"each request has {dims['tokens']} tokens, but windows has {dims['steps']} steps"
        dims.fail(problem, "allocate a step for each draft")
