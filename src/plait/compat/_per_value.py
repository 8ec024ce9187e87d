"""The recurrent functions' beta and decay for each value channel, which the native op lacks.

The rows of a state never mix, so each value channel can run as a head of its own, of size 1. That is exact, but slow.
"""

from typing import Any

from torch import Tensor

from plait.core.checks import Dims
from plait.delta import checks
from plait.delta.ops import delta_prefill
from plait.delta.options import Gate

_AXES = "batch tokens value_heads value_dim"


def advance(
    function: str,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    gv: Tensor | None,
    state: Tensor | None,
    *,
    gate: Gate | None = None,
    **options: Any,
) -> Tensor:
    """`delta_prefill`, with a beta that may be per value channel. `gv` is added to g, so it excludes a `gate`."""
    q, k, v, g, beta = inputs
    dims = Dims(function)
    dims.check("v", v, _AXES)
    checks.check_not_empty(dims, "v", "value_dim")
    if dims.rank("beta", beta) == 3:
        dims.check("beta", beta, "batch tokens value_heads")
        beta = beta.unsqueeze(3).expand(v.shape)
    dims.check("beta", beta, _AXES)
    dims.optional("gv", gv, _AXES)
    per_channel = checks.check_tokens(dims, "batch tokens", q, k, v, g, beta[..., 0], None, "")
    if state is not None:
        checks.check_states(dims, "state", state, "slots")
    A_log, dt_bias, lower_bound = checks.check_gate(dims, gate, per_channel)

    def spread(x: Tensor, axis: int, head: int) -> Tensor:
        return x.narrow(axis, head, 1).expand(*x.shape[:axis], dims["value_dim"], *x.shape[axis + 1 :])

    o, group = v.new_empty(v.shape), dims["value_heads"] // dims["key_heads"]
    # A head at a time, as the scratch grows with the number of heads in a call.
    for head in range(dims["value_heads"]):
        decay = spread(g, 2, head)
        if gv is not None:
            decay = decay.float() + (gv[:, :, head, :, None] if per_channel else gv[:, :, head])
        head_A_log, head_dt_bias = (None if x is None else spread(x, 0, head) for x in (A_log, dt_bias))
        delta_prefill(
            q[:, :, head // group, None],
            k[:, :, head // group, None],
            v[:, :, head, :, None],
            decay,
            beta[:, :, head],
            None if state is None else state[:, head, :, None],
            gate=None if gate is None else Gate(head_A_log, head_dt_bias, lower_bound),
            out=o[:, :, head, :, None],
            **options,
        )
    return o
