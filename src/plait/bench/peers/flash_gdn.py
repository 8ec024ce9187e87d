"""The GDN prefill kernels of FlashInfer and FlashQLA."""

from importlib import import_module

from plait.bench.families.base import Step
from plait.bench.families.prefill import PrefillCase, PrefillInputs
from plait.bench.peers.fla import prefill_keywords
from plait.bench.peers.sglang_loader import KERNELS, load


def flashinfer(case: PrefillCase, x: PrefillInputs) -> Step:
    chunked = import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    unit = load(f"{KERNELS}.fla.l2norm").l2norm_fwd  # FlashInfer leaves this to its caller
    decay = x.g[0].exp()  # the factor, not its log
    batch = {"initial_state": x.state, "cu_seqlens": x.cu_seqlens.long(), "max_seqlen": max(case.lengths)}
    return lambda layer: chunked(unit(x.q[0]), unit(x.k[0]), x.v[0], decay, x.beta[0], output_final_state=True, **batch)


def flashqla(case: PrefillCase, x: PrefillInputs) -> Step:
    chunked = import_module("flash_qla").chunk_gated_delta_rule
    return lambda layer: chunked(*x[:5], output_final_state=True, state_v_first=True, **prefill_keywords(x))
