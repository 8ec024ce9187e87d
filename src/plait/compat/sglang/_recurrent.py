"""SGLang's recurrent update from raw gates, which serves both multi-token decode and speculative verify."""

from torch import Tensor

from plait.compat import _delta
from plait.compat._errors import fail_as, on_behalf_of, refuse
from plait.compat.sglang._indices import leading
from plait.core.checks import Dims, fail
from plait.core.shortcut import shortcut
from plait.delta.recurrent import InputRing, Snapshots, Softplus, delta_recurrent

_FUNCTION = "fused_sigmoid_gating_delta_rule_update"
_ALIASES = {
    "g": "a",
    "beta": "b",
    "state": "initial_state_source",
    "slots": "initial_state_indices",
    "snapshots": "intermediate_states_buffer",
    "snapshot_rows": "intermediate_state_indices",
    "parents": "retrieve_parent_token",
    "ring": "(replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta)",
}


@shortcut
def fused_sigmoid_gating_delta_rule_update(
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
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    match_cutedsl_decode: bool = False,
) -> Tensor:
    """GDN or KDA on the pool `initial_state_source`. q, k, v and the result are [batch, tokens, heads, dim].

    a and b are raw, with a row for each token. A negative index is padding, which runs from a zero state.

    `intermediate_states_buffer[intermediate_state_indices[n], t]` receives the state after token t of sequence n. With
    `retrieve_parent_token`, a token continues from its parent's. `cache_ring` stores each token's v and k, and its
    final g and beta, by slot. `cache_steps` has no effect.
    """
    fix = "drop it and pass b before its sigmoid; plait does not reproduce another kernel's rounding"
    refuse(_FUNCTION, fix, match_cutedsl_decode=bool(match_cutedsl_decode))
    _delta.check_ranks(_FUNCTION, q=q, k=k, v=v)
    sequences = _delta.count_sequences(_FUNCTION, q, cu_seqlens)
    if scale is not None and not scale > 0:
        fail_as(AssertionError, _FUNCTION, f"scale must be positive, got {scale}", "None means key_dim ** -0.5")
    snapshots = None
    if intermediate_states_buffer is not None:
        rows, parents = leading(intermediate_state_indices, sequences), leading(retrieve_parent_token, sequences)
        snapshots = Snapshots(intermediate_states_buffer, rows, parents)
    elif retrieve_parent_token is not None:
        option = "retrieve_parent_token without intermediate_states_buffer"
        refuse(_FUNCTION, "pass the buffer, or call plait.delta_verify, which needs none", **{option: True})
    ring = _ring(replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta, is_kda) if cache_ring else None
    g, beta = _by_token("a", a, v, k.shape[3] if is_kda else None), _by_token("b", b, v, None)
    with on_behalf_of(_FUNCTION, _ALIASES):
        return delta_recurrent(
            q,
            k,
            v,
            g,
            beta,
            initial_state_source,
            cu_seqlens=cu_seqlens,
            slots=None if initial_state_source is None else leading(initial_state_indices, sequences),
            gate=_delta.raw_gate(A_log, dt_bias, lower_bound),
            softplus=Softplus(softplus_beta, softplus_threshold),
            normalize_qk=use_qk_l2norm_in_kernel,
            scale=scale,
            update_state=not disable_state_update,
            snapshots=snapshots,
            ring=ring,
        )


def _by_token(name: str, x: Tensor, v: Tensor, key_dim: int | None) -> Tensor:
    """A raw gate with the native axes. Hosts merge those of the tokens, or those of a row, or both."""
    batch, tokens, heads, _ = v.shape
    row = (heads,) if key_dim is None else (heads, key_dim)
    width = heads * (1 if key_dim is None else key_dim)
    if (
        Dims(_FUNCTION).rank(name, x) < 2
        or x.numel() != batch * tokens * width
        or (x.shape[-1] != width and x.shape[-len(row) :] != row)
    ):
        problem = (
            f"{name} has shape {list(x.shape)}, but must have a row of {width} for each of {batch * tokens} tokens"
        )
        fail(_FUNCTION, problem, "b has an entry for each value head, and so has a unless is_kda is set")
    return x.reshape(batch, tokens, *row)


def _ring(v: Tensor | None, k: Tensor | None, g: Tensor | None, beta: Tensor | None, is_kda: bool) -> InputRing:
    if v is None or k is None or g is None or beta is None:
        problem = "cache_ring needs replayssm_rawv, replayssm_rawk, replayssm_g and replayssm_beta"
        fail_as(AssertionError, _FUNCTION, problem, "pass all four")
    ranks, wanted = [x.dim() for x in (v, k, g, beta)], [4, 4, 4 if is_kda else 3, 3]
    if ranks != wanted:
        problem = f"cache_ring needs per-layer ring views of ranks {wanted}, got {ranks}"
        fail_as(AssertionError, _FUNCTION, problem, "index each by the layer")
    return InputRing(v, k, g, beta)
