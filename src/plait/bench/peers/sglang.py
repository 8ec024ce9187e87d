"""SGLang's Triton kernels for prefill and the residual, and the Helion prefill that it ships."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import rms_norm

from plait.bench.families.base import Step
from plait.bench.families.prefill import PrefillCase, PrefillInputs
from plait.bench.families.residual import ResidualCase, ResidualInputs
from plait.bench.peers.fla import prefill_keywords
from plait.bench.peers.sglang_loader import KERNELS, RESIDUAL, load, load_helion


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
    return _kda_prefill(load_helion("kda_prefill").chunk_kda, x)


def residual(case: ResidualCase, x: ResidualInputs) -> Step:
    """SGLang's route on Hopper: a kernel for the scores, one for the mix, and an ordinary RMSNorm."""
    mix = load(RESIDUAL)._mix_fused
    projection = SimpleNamespace(weight=x.score_weight)
    norm = SimpleNamespace(weight=torch.ones_like(x.score_weight), variance_epsilon=case.eps)
    return lambda layer: rms_norm(
        mix(x.prefixes[layer], x.banks[layer], case.nvb, projection, norm), [case.hidden], x.norm_weight, case.eps
    )
