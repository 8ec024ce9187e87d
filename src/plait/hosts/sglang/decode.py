"""GDN and KDA decode and verify. Most hooks are on kernel functions, which some callers reach past the dispatcher.

GDN's verify on a circular ring has no route. That ring's rows are requests and not slots, and the verify itself appends
to it, so `delta_verify` would need copies in and out.
"""

from typing import Any

from torch import Tensor

from plait.compat import sglang as drop_ins
from plait.compat._delta import raw_gate
from plait.core.shortcut import shortcut
from plait.delta.ops import delta_decode
from plait.hosts.sglang.route import KERNELS, LINEAR, Route, refuse_unknown, why_untimed_method, why_untimed_pool


@shortcut
def _step(
    tokens: tuple[Tensor, ...], A_log: Tensor, dt_bias: Tensor, lower_bound: float | None, pool: Tensor, slots: Tensor
) -> Tensor:
    q, k, v, a, b = tokens
    _, requests, heads, _ = v.shape
    g, beta, gate = (
        a.reshape(requests, heads, k.shape[3]),
        b.reshape(requests, heads),
        raw_gate(A_log, dt_bias, lower_bound),
    )
    return delta_decode(q[0], k[0], v[0], g, beta, pool, slots=slots, gate=gate, beta_gate="sigmoid")[None]


def _kda_decode(
    self: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> Tensor:
    """The bounded gate's way to decode. A graph's padded rows are empty in `query_start_loc`, and have slot -1."""
    refuse_unknown(kwargs)
    if q.shape[:2] != (1, query_start_loc.shape[0] - 1):
        raise NotImplementedError("the requests do not have one token each")
    return _step((q, k, v, a, b), A_log, dt_bias, lower_bound, ssm_states, cache_indices)


def _take_two_launches(self: object, **kwargs: Any) -> bool:
    """SGLang then calls the convolution and the recurrence. On plait the two take less time than its one."""
    return False


def _why_packed_untimed(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    *args: Any,
    **kwargs: Any,
) -> str | None:
    return why_untimed_pool(mixed_qkv, initial_state)


def _why_recurrent_untimed(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> str | None:
    return why_untimed_pool(q, initial_state_source)


GDN = Route(
    "GDN decode",
    f"{KERNELS}.fla.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode",
    drop_ins.fused_recurrent_gated_delta_rule_packed_decode,
    _why_packed_untimed,
)
KDA = Route(
    "KDA decode",
    f"{KERNELS}.fla.fused_recurrent.fused_recurrent_kda_packed_decode",
    drop_ins.fused_recurrent_kda_packed_decode,
    _why_packed_untimed,
)
BOUNDED_KDA = Route(KDA.name, f"{LINEAR}.kernels.kda_triton.TritonKDAKernel.decode", _kda_decode, why_untimed_method)
REPLAY = Route(
    "ReplaySSM decode",
    f"{KERNELS}.linear.fused_recurrent_linear_replayssm.fused_recurrent_linear_replayssm_decode",
    drop_ins.fused_recurrent_linear_replayssm_decode,
    _why_packed_untimed,
)
# SGLang's own `covered` still picks the calls, so its kernel can take any that plait refuses.
FUSED = Route("fused KDA decode", f"{KERNELS}.kda_fused_decode.kda_fused_decode", drop_ins.kda_fused_decode)
VERIFY = Route(
    "GDN and KDA verify",
    f"{KERNELS}.linear.fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update",
    drop_ins.fused_sigmoid_gating_delta_rule_update,
    _why_recurrent_untimed,
    ("triton",),
)
FUSED_VERIFY = Route(
    "fused KDA verify",
    f"{LINEAR}.kda_backend.KDAAttnBackend._can_run_fused_chain_verify",
    _take_two_launches,
    any_parameters=True,
    needs=VERIFY,
)
ROUTES = (GDN, KDA, BOUNDED_KDA, REPLAY, FUSED, VERIFY, FUSED_VERIFY)
