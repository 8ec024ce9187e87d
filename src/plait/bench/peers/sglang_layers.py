"""SGLang's Triton kernels for whole layers, in the order in which its backends call them."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from plait.bench import timing
from plait.bench.families.attention import AttentionInputs
from plait.bench.families.base import Step
from plait.bench.families.residual_pass import PassInputs, ResidualPassCase
from plait.bench.model.attention import AttentionLayerCase, Cache
from plait.bench.model.linear import LayerInputs, LayerPrefillCase
from plait.bench.peers.fla import prefill_keywords
from plait.bench.peers.sglang_decode import gated_norm
from plait.bench.peers.sglang_loader import KERNELS, MAMBA, RESIDUAL, has_dependent_launch, load

_SPLITS = (1, 2, 4, 8, 16)  # of a decode's keys. A server picks by a rule of thumb, and here the fastest is taken


def linear_prefill(case: LayerPrefillCase, x: LayerInputs) -> Step:
    bare, tokens = case.bare, x.bare
    convolve, norm = load(f"{MAMBA}.causal_conv1d_triton").causal_conv1d_fn, gated_norm(bare.rule, x.norm)
    batch = {"query_start_loc": tokens.cu_seqlens, "seq_lens_cpu": list(bare.lengths), "cache_indices": tokens.slots}
    pool = {"initial_state_indices": tokens.slots}

    def gdn(qkv: Tensor) -> Tensor:
        A_log, dt_bias, _ = tokens.options()["gate"]
        sizes = bare.key_heads, bare.key_heads, bare.value_heads, *[bare.dim] * 3
        q, k, v = load(f"{KERNELS}.triton_gdn_fused_proj").fused_qkv_split_gdn_prefill(qkv, *sizes)
        gates = load(f"{KERNELS}.linear.fused_gdn_gating").fused_gdn_gating(A_log, tokens.g[0], tokens.beta[0], dt_bias)
        chunked = load(f"{KERNELS}.fla.chunk").chunk_gated_delta_rule
        return chunked(q, k, v, *gates, **pool, **prefill_keywords(tokens._replace(gate=None)))[0]

    def kda(qkv: Tensor) -> Tensor:
        chunked = load(f"{KERNELS}.fla.kda").chunk_kda
        return chunked(*case.heads(qkv), tokens.g, tokens.beta, beta_is_raw=True, **pool, **prefill_keywords(tokens))

    def step(layer: int) -> Tensor:
        qkv = convolve(x.qkv.T, x.conv.weight, None, x.conv.state, has_initial_state=x.has_state, **batch).T
        return norm((gdn if bare.rule == "gdn" else kda)(qkv))

    return step


def _boundaries(case: AttentionLayerCase, device: torch.device) -> Tensor:
    return torch.arange(case.batch + 1, dtype=torch.int32, device=device) * case.keys


def attention_prefill(case: AttentionLayerCase, inputs: tuple[AttentionInputs, Cache]) -> Step:
    q, k, v = (x.flatten(0, 1) for x in inputs[0])
    attend, bounds = load(f"{KERNELS}.extend_attention").extend_attention_fwd, _boundaries(case, q.device)
    no_prefix = torch.zeros_like(bounds), bounds.new_empty(0, dtype=torch.int64)

    def step(layer: int) -> Tensor:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        attend(q, k, v, out, k, v, bounds, *no_prefix, None, True, None, case.keys, 1.0, 1.0)
        return out.unflatten(0, (case.batch, -1))

    return step


def attention_step(case: AttentionLayerCase, inputs: tuple[AttentionInputs, Cache]) -> Step:
    (q, _, values), cache = inputs
    attend, page_size = load(f"{KERNELS}.decode_attention").decode_attention_fwd, cache.rows[0].shape[1]
    k, v = cache.rows[0].flatten(0, 1), cache.rows[-1].flatten(0, 1)[..., : values.shape[3]]
    keys = torch.arange(case.keys, device=q.device)
    cells = (cache.table[:, keys // page_size] * page_size + keys % page_size).flatten()
    options = {"has_mla": case.shape.latent is not None, "use_pdl": has_dependent_launch()}
    bounds = _boundaries(case, q.device)

    def split_into(splits: int) -> Step:
        parts = q.new_empty(case.batch, q.shape[2], splits, v.shape[2], dtype=torch.float32)
        scratch = parts, parts.new_empty(parts.shape[:3]), torch.full_like(cache.lengths, splits), splits

        def step(layer: int) -> Tensor:
            out = q.new_empty(*q.shape[:3], v.shape[2])
            attend(q[:, 0], k, v, out[:, 0], bounds, cells, *scratch, q.shape[3] ** -0.5, 1.0, 1.0, **options)
            return out

        return step

    return min(map(split_into, _SPLITS), key=lambda step: timing.time_graph(lambda: step(0)))


def residual_pass(case: ResidualPassCase, x: PassInputs) -> Step:
    """On Hopper the add, the bank's write and the output norm are each a kernel of their own."""
    mix = load(RESIDUAL)._mix_fused
    projections = [SimpleNamespace(weight=weight) for weight in x.score_weights]
    norm = SimpleNamespace(weight=torch.ones_like(x.score_weights[0]), variance_epsilon=case.eps)

    def reader(read: int, prefix: Tensor, addend: Tensor | None = None, **written: Tensor | None) -> Tensor:
        nvb = case.schedule.nvb(read)
        if addend is not None:
            prefix = torch.add(prefix, addend, out=x.prefix)
        if read in case.schedule.writes:
            x.bank[:, nvb] = prefix
        mixed = mix(prefix, x.bank, nvb, projections[read], norm) if nvb else prefix
        return rms_norm(mixed, [case.hidden], x.norm_weights[read], case.eps)

    return case.reads_by(x, lambda: reader)
