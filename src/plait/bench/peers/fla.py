"""Flash Linear Attention's own kernels."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from plait.bench.families.base import Step
from plait.bench.families.prefill import PrefillCase, PrefillInputs
from plait.bench.families.residual import ResidualCase, ResidualInputs


def _ops(name: str, gluon: bool = False) -> ModuleType:
    # FLA hands calls to other libraries when they are installed, and those are timed under their own names.
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0", FLA_TILELANG="0", FLA_ATTNRES_GLUON=str(int(gluon)))
    os.environ.setdefault("FLA_CACHE_RESULTS", "0")
    return import_module(f"fla.ops.{name}")


def prefill_keywords(x: PrefillInputs) -> dict[str, Any]:
    """What FLA's chunked functions have in common with those that descend from them."""
    gate = x.gate._asdict() if x.gate else {}
    return {"initial_state": x.state, "cu_seqlens": x.cu_seqlens, "use_qk_l2norm_in_kernel": True, **gate}


def gdn_prefill(case: PrefillCase, x: PrefillInputs) -> Step:
    chunked = _ops("gated_delta_rule").chunk_gated_delta_rule
    return lambda layer: chunked(*x[:5], output_final_state=True, state_v_first=True, **prefill_keywords(x))


def kda_prefill(case: PrefillCase, x: PrefillInputs) -> Step:
    chunked = _ops("kda").chunk_kda
    # `safe_gate` takes a faster path that overflows without a lower bound.
    raw = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "safe_gate": case.has_lower_bound}
    return lambda layer: chunked(*x[:5], output_final_state=True, state_v_first=True, **raw, **prefill_keywords(x))


def residual(case: ResidualCase, x: ResidualInputs, gluon: bool = False) -> Step:
    mix, ones = _ops("attnres", gluon).fused_attnres, torch.ones_like(x.score_weight)
    rows = x.separate_rows(case.nvb)
    return lambda layer: mix(x.score_weight, rows[layer], ones, x.norm_weight, case.eps)


def gluon_residual(case: ResidualCase, x: ResidualInputs) -> Step:
    return residual(case, x, gluon=True)
