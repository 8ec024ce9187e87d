"""GDN and KDA prefill. The hooks are on SGLang's Triton kernel classes, so a backend that the user names is kept."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from plait.compat.sglang import chunk_gated_delta_rule, chunk_kda
from plait.delta.calls import SNAPSHOT_TOKENS
from plait.delta.ops import delta_prefill
from plait.delta.options import Snapshot
from plait.hosts.sglang.route import HALVES, KERNELS, LINEAR, Route, refuse_unknown, why_untimed_method

_BACKENDS = ("hopper", "triton")  # each is ahead of SGLang's Triton kernels
_KEYWORDS = {
    *("output", "track_state", "track_chunk_idx", "track_ssm_h_src", "chunk_indices"),
    # These are for other kernel classes, or only lay out a grid.
    *(
        "chunk_offsets",
        "extend_prefix_lens",
        "extend_seq_lens_cpu",
        "is_spec_decode",
        "layer_id",
        "num_state_checkpoints",
    ),
    *(
        "state_checkpoint_cu_starts",
        "state_checkpoint_every_n_tokens",
        "state_checkpoint_indices",
        "track_ssm_h_batch_src",
    ),
}


def _gdn_extend(
    self: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    inplace_update: bool = True,
    **kwargs: Any,
) -> tuple[Tensor, None, Tensor | None]:
    refuse_unknown(kwargs, _KEYWORDS)
    if "track_state" not in kwargs:  # a caller that knows of no snapshot may read h
        batch = ssm_states, cache_indices, query_start_loc
        return chunk_gated_delta_rule(
            q, k, v, g, beta, None, *batch, use_qk_l2norm_in_kernel=True, inplace_update=inplace_update
        )
    tracked = kwargs["track_state"]
    out = delta_prefill(
        *(q, k, v, g, beta, ssm_states),
        cu_seqlens=query_start_loc,
        slots=cache_indices,
        compute_padding=True,
        update_state=inplace_update,
        snapshot=None if tracked is None else Snapshot(tracked, kwargs["track_chunk_idx"]),
        out=kwargs.get("output"),
    )
    return out, None, None


def _gdn_extend_and_track(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang's own kernel ignores `track_state`, which plait has promised to fill."""
    out, final, h = original(*args, **kwargs)
    if (tracked := kwargs.get("track_state")) is not None:
        chunks = (kwargs["query_start_loc"].diff() + SNAPSHOT_TOKENS - 1) // SNAPSHOT_TOKENS
        rows = chunks.cumsum(0) - chunks + kwargs["track_chunk_idx"]
        tracked.copy_(h[0, rows.clamp(0, h.shape[1] - 1)])  # the row of an untracked request is never read
    return out, final, h


def _kda_extend(
    self: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_is_raw: bool = False,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> Any:
    refuse_unknown(kwargs, _KEYWORDS)
    # The prefix cache asks for h, but reads only the snapshot, and with no rows to track not even that.
    tracked, rows = kwargs.get("track_state"), kwargs.get("track_ssm_h_src")
    unread = return_intermediate_states and rows is not None and (tracked is not None or rows.numel() == 0)
    result = chunk_kda(
        *(q, k, v, g, beta),
        initial_state=ssm_states,
        initial_state_indices=cache_indices,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=query_start_loc,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        output_intermediate_states=return_intermediate_states and not unread,
        track_state=tracked,
        track_chunk_idx=kwargs.get("track_chunk_idx"),
        beta_is_raw=beta_is_raw,
        chunk_indices=kwargs.get("chunk_indices"),
    )
    return (result, None) if unread else result


def _keep_triton_class(model_runner: object) -> None:
    """On some GPUs SGLang's default is FlashInfer, whose class has no hook."""


def _split_without_copying(
    mixed_qkv: Tensor, num_q_heads: int, num_k_heads: int, num_v_heads: int, head_q: int, head_k: int, head_v: int
) -> tuple[Tensor, ...]:
    """Every kernel of SGLang takes such views, since it makes them itself for rows of over 8192 channels."""
    q, k, v = mixed_qkv[None].split_with_sizes((num_q_heads * head_q, num_k_heads * head_k, num_v_heads * head_v), 2)
    return q.unflatten(2, (-1, head_q)), k.unflatten(2, (-1, head_k)), v.unflatten(2, (-1, head_v))


def _why_split_untimed(
    mixed_qkv: Tensor, num_q_heads: int, num_k_heads: int, num_v_heads: int, head_q: int, head_k: int, head_v: int
) -> str | None:
    return None if mixed_qkv.dtype in HALVES and head_k == head_v == 128 else "SGLang's kernel needs the copies"


GDN = Route(
    "GDN prefill",
    f"{LINEAR}.kernels.gdn_triton.TritonGDNKernel.extend",
    _gdn_extend,
    why_untimed_method,
    _BACKENDS,
    fall_back=_gdn_extend_and_track,
    promises="supports_track_state_snapshot",
)
KDA = Route(
    "KDA prefill", f"{LINEAR}.kernels.kda_triton.TritonKDAKernel.extend", _kda_extend, why_untimed_method, _BACKENDS
)
SPLIT = Route(
    GDN.name,
    f"{KERNELS}.triton_gdn_fused_proj.fused_qkv_split_gdn_prefill",
    _split_without_copying,
    _why_split_untimed,
    needs=GDN,
)
ROUTES = (
    GDN,
    SPLIT,
    Route(GDN.name, f"{LINEAR}.gdn_backend.flashinfer_gdn_prefill_default", _keep_triton_class, needs=GDN),
    KDA,
    Route(KDA.name, f"{LINEAR}.kda_backend.flashinfer_kda_prefill_default", _keep_triton_class, needs=KDA),
)
