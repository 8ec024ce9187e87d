"""SGLang's Triton kernels, and the Helion kernels that it ships."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import rms_norm

from plait.bench.families.base import Step
from plait.bench.families.decode import DecodeCase, DecodeInputs
from plait.bench.families.prefill import PrefillCase, PrefillInputs
from plait.bench.families.residual import ResidualCase, ResidualInputs
from plait.bench.peers.fla import prefill_keywords
from plait.bench.peers.sglang_loader import KERNELS, RESIDUAL, load


def _helion(module: str) -> ModuleType:
    # Helion 1.6 imports this name, which PyTorch 2.11 lacks.
    compat = import_module("torch._inductor.runtime.triton_compat")
    vars(compat).setdefault("IntelGPUError", type("IntelGPUError", (Exception,), {}))
    return load(f"{KERNELS}.helion.{module}")


def gdn_prefill(case: PrefillCase, x: PrefillInputs) -> Step:
    chunked = load(f"{KERNELS}.fla.chunk").chunk_gated_delta_rule
    return lambda layer: (chunked(*x[:5], initial_state_indices=x.slots, **prefill_keywords(x))[0], x.state)


def _kda_prefill(chunked: Callable[..., Any], x: PrefillInputs) -> Step:
    return lambda layer: (
        chunked(*x[:5], initial_state_indices=x.slots, beta_is_raw=True, **prefill_keywords(x)),
        x.state,
    )


def kda_prefill(case: PrefillCase, x: PrefillInputs) -> Step:
    return _kda_prefill(load(f"{KERNELS}.fla.kda").chunk_kda, x)


def helion_prefill(case: PrefillCase, x: PrefillInputs) -> Step:
    return _kda_prefill(_helion("kda_prefill").chunk_kda, x)


def _decode(kernel: Callable[..., Any], case: DecodeCase, x: DecodeInputs, **keywords: Any) -> Step:
    def step(layer: int) -> torch.Tensor:
        token, ring = (x.qkv, x.g, x.beta, x.A_log, x.dt_bias, case.dim**-0.5), x.ring(layer)
        rest = (ring.d, ring.k, ring.g, x.out, x.slots, ring.cursor) if ring else (x.out, x.slots)
        kernel(*token, x.pool(layer), *rest, use_qk_l2norm_in_kernel=True, **keywords)
        return x.out

    return step


def decode(case: DecodeCase, x: DecodeInputs) -> Step:
    rule = "kda" if case.rule == "kda" else "gated_delta_rule"
    return _decode(getattr(load(f"{KERNELS}.fla.fused_recurrent"), f"fused_recurrent_{rule}_packed_decode"), case, x)


def replay(case: DecodeCase, x: DecodeInputs) -> Step:
    kernel = load(f"{KERNELS}.linear.fused_recurrent_linear_replayssm").fused_recurrent_linear_replayssm_decode
    g = case.gate_by_head(x.g)
    return _decode(kernel, case, x._replace(g=g, dt_bias=x.dt_bias.view(g.shape[1:])), is_kda=case.rule == "kda")


def helion_decode(case: DecodeCase, x: DecodeInputs) -> Step:
    return _decode(_helion("kda_decode").helion_fused_recurrent_kda_packed_decode, case, x)


def helion_replay(case: DecodeCase, x: DecodeInputs) -> Step:
    return _decode(_helion("kda_replayssm").helion_fused_recurrent_kda_replayssm_decode, case, x)


def residual(case: ResidualCase, x: ResidualInputs) -> Step:
    """SGLang's route on Hopper: a kernel for the scores, one for the mix, and an ordinary RMSNorm."""
    mix = load(RESIDUAL)._mix_fused
    projection = SimpleNamespace(weight=x.score_weight)
    norm = SimpleNamespace(weight=torch.ones_like(x.score_weight), variance_epsilon=case.eps)
    return lambda layer: rms_norm(
        mix(x.prefixes[layer], x.banks[layer], case.nvb, projection, norm), [case.hidden], x.norm_weight, case.eps
    )
