"""SGLang's Triton and Helion kernels for decode and for speculation, called as its models call them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import plait
from plait.bench.families.base import Step, TwoPasses
from plait.bench.families.decode import DecodeCase, DecodeInputs
from plait.bench.families.step import StepCase, StepInputs
from plait.bench.families.verify import VerifyCase, VerifyInputs
from plait.bench.peers.sglang_loader import KERNELS, MAMBA, load, load_helion

SOFTPLUS = (1.0, 20.0)  # its beta and threshold


def _decode(kernel: Callable[..., Any], case: DecodeCase, x: DecodeInputs, **keywords: Any) -> Callable[..., Tensor]:
    def after_qkv(layer: int) -> tuple[Any, ...]:
        ring = x.ring(layer)
        rest = (ring.d, ring.k, ring.g, x.out, x.slots, ring.cursor[x.slots]) if ring else (x.out, x.slots)
        return x.g, x.beta, x.A_log, x.dt_bias, case.dim**-0.5, x.pool(layer), *rest

    arguments = [after_qkv(layer) for layer in range(case.layers)]

    def run(layer: int, qkv: Tensor = x.qkv) -> Tensor:
        kernel(qkv, *arguments[layer], use_qk_l2norm_in_kernel=True, **keywords)
        return x.out

    return run


def decode(case: DecodeCase, x: DecodeInputs) -> Callable[..., Tensor]:
    rule = "kda" if case.rule == "kda" else "gated_delta_rule"
    kernel = getattr(load(f"{KERNELS}.fla.fused_recurrent"), f"fused_recurrent_{rule}_packed_decode")
    return _decode(kernel, case, x, **{} if x.lower_bound is None else {"lower_bound": x.lower_bound})


def replay(case: DecodeCase, x: DecodeInputs) -> Callable[..., Tensor]:
    kernel = load(f"{KERNELS}.linear.fused_recurrent_linear_replayssm").fused_recurrent_linear_replayssm_decode
    g = case.gate_by_head(x.g)
    return _decode(kernel, case, x._replace(g=g, dt_bias=x.dt_bias.view(g.shape[1:])), is_kda=case.rule == "kda")


def helion_decode(case: DecodeCase, x: DecodeInputs) -> Step:
    return _decode(load_helion("kda_decode").helion_fused_recurrent_kda_packed_decode, case, x)


def helion_replay(case: DecodeCase, x: DecodeInputs) -> Step:
    return _decode(load_helion("kda_replayssm").helion_fused_recurrent_kda_replayssm_decode, case, x)


def gated_norm(rule: str, norm: plait.Norm) -> Callable[[Tensor], Tensor]:
    """Kimi and Qwen each use their own function of this name."""
    z, weight, eps, activation = norm
    kernel = load(f"{KERNELS}.fla.{'fused_norm_gate' if rule == 'kda' else 'layernorm_gated'}").rms_norm_gated
    if rule == "kda":
        return lambda out: kernel(out, z, weight, None, activation, eps=eps)
    z = z.view(-1, len(weight))
    return lambda out: kernel(x=out.view(z.shape), weight=weight, bias=None, z=z, eps=eps, is_rms_norm=True)


def step(case: StepCase, x: StepInputs) -> Step:
    update = load(f"{MAMBA}.causal_conv1d_triton").causal_conv1d_update
    recurrence, norm = (replay if case.bare.ring else decode)(case.bare, x.bare), gated_norm(case.bare.rule, x.norm)

    def run(layer: int) -> Tensor:
        weight, state, bias, activation = x.convs[layer]
        qkv = update(x.bare.qkv, state, weight, bias, activation, conv_state_indices=x.bare.slots)
        return norm(recurrence(layer, qkv))

    return run


def verify(case: VerifyCase, x: VerifyInputs) -> Step:
    """A snapshot for each draft, and then one launch that copies the accepted ones into the pools of all layers."""
    update = load(f"{KERNELS}.linear.fused_sigmoid_gating_recurrent").fused_sigmoid_gating_delta_rule_update
    scatter = load(f"{MAMBA}.mamba_state_scatter_triton").fused_mamba_state_scatter_with_mask
    bare, rows = x.bare, torch.arange(case.bare.batch, dtype=torch.int32, device=x.last.device)
    snapshots = bare.pools.new_empty(case.layers, len(rows), case.drafts, *bare.pools.shape[2:])
    tokens = (bare.A_log, bare.g, bare.dt_bias, *SOFTPLUS, *case.bare.tokens(bare)[:3], bare.beta)

    def run(layer: int) -> Tensor:
        return update(
            *tokens,
            bare.pool(layer),
            bare.slots,
            use_qk_l2norm_in_kernel=True,
            is_kda=case.bare.rule == "kda",
            disable_state_update=True,
            intermediate_states_buffer=snapshots[layer],
            intermediate_state_indices=rows,
            cache_steps=case.drafts,
            retrieve_parent_token=x.parents,
        )

    def commit(layers: range) -> None:
        chosen = slice(layers.start, layers.stop)
        scatter(bare.pools[chosen], snapshots[chosen], bare.slots, x.last, rows)

    return TwoPasses(run, commit)
