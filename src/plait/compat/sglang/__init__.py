"""Drop-ins for SGLang's attention kernels, in one flat namespace."""

from plait.compat.sglang._conv import causal_conv1d_fn, causal_conv1d_update
from plait.compat.sglang._decode import (
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_kda_packed_decode,
    fused_recurrent_linear_replayssm_decode,
    helion_fused_recurrent_kda_packed_decode,
    helion_fused_recurrent_kda_replayssm_decode,
)
from plait.compat.sglang._flash_attention import flash_attn_varlen_func, flash_attn_with_kvcache
from plait.compat.sglang._fused_decode import kda_fused_decode, kda_fused_decode_covered
from plait.compat.sglang._merge import merge_state_triton
from plait.compat.sglang._norm import rms_norm_gated
from plait.compat.sglang._recurrent import fused_sigmoid_gating_delta_rule_update
from plait.compat.sglang._residual import (
    attn_res_fused_direct_ag,
    attn_res_fused_pull_rs,
    attn_res_fused_tma,
    register_comm,
)
from plait.compat.sglang._sequences import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from plait.compat.sglang._tnd import fused_infer_attention_varlen

__all__ = [
    "attn_res_fused_direct_ag",
    "attn_res_fused_pull_rs",
    "attn_res_fused_tma",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_infer_attention_varlen",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda",
    "fused_recurrent_kda_packed_decode",
    "fused_recurrent_linear_replayssm_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "helion_fused_recurrent_kda_packed_decode",
    "helion_fused_recurrent_kda_replayssm_decode",
    "kda_fused_decode",
    "kda_fused_decode_covered",
    "merge_state_triton",
    "register_comm",
    "rms_norm_gated",
]
