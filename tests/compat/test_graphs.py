"""The drop-ins read no length or slot on the host, so a captured call follows new ones."""

from functools import partial

import pytest
import torch

from plait.compat import fla, flash_attn2, flash_attn3, flash_attn4, sglang
from tests.compat.cases import inputs
from tests.compat.flash_cases import E4M3, descales, rotary_step
from tests.compat.test_sglang_decode import step as decode_step
from tests.composition import check_graph_follows
from tests.delta.cases import pool
from tests.softmax.cases import dense, packed, paged
from tests.support import boundaries, ints, randn

NORMALIZED = {"use_qk_l2norm_in_kernel": True}


def sequences(rule, lengths):
    tensors = dict(zip(("q", "k", "v", "g", "beta"), inputs(rule, 1, 128)[0], strict=True))
    return tensors | {"initial_state": pool(2), "cu_seqlens": boundaries(lengths)}


def fla_case(lengths, slots):
    return partial(fla.chunk_kda, output_final_state=True, state_v_first=True, **NORMALIZED), sequences("kda", lengths)


def prefill_case(lengths, slots):
    def prefill(**tensors):
        o, _, h = sglang.chunk_gated_delta_rule(**tensors, **NORMALIZED)
        return o, h[:, :2]  # the rest may be spare

    return prefill, sequences("gdn", lengths) | {"initial_state_indices": ints(slots)}


def replay_case(lengths, slots):
    function = sglang.helion_fused_recurrent_kda_replayssm_decode
    arguments, _ = decode_step(function, "kda bounded")
    arguments |= {"ssm_state_indices": ints([*slots, -1, 3]), "force_flush": ints([*slots, 0, 0])}
    tensors = {name: arguments.pop(name) for name, x in list(arguments.items()) if torch.is_tensor(x)}
    return partial(function, **arguments), tensors


def varlen_case(lengths, slots):
    return partial(sglang.flash_attn_varlen_func, causal=True), packed(lengths, lengths)


def kvcache_case(lengths, slots):
    _, k_cache, v_cache = dense(2, 1, 128).values()
    cache = {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": ints(lengths), "cache_batch_idx": ints(slots)}
    return partial(sglang.flash_attn_with_kvcache, causal=True), dense(2, 1, 1) | cache


def rotary_case(lengths, slots):
    tensors = rotary_step([15, 15]) | {"cache_seqlens": ints(lengths) % 16, "cache_batch_idx": ints(slots)}
    return partial(flash_attn3.flash_attn_with_kvcache, causal=True), tensors


def fp8_case(lengths, slots):
    tensors = packed(lengths, lengths) | descales("qkv")
    tensors |= {name: tensors[name].to(E4M3) for name in "qkv"}
    return partial(flash_attn3.flash_attn_varlen_func, max_seqlen_q=128, max_seqlen_k=128, causal=True), tensors


def block_table_case(lengths, slots):
    q, cu_seqlens_q, k, v, table, _ = paged([1, 1], [127, 127]).values()
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": boundaries(lengths)}
    step = partial(flash_attn2.flash_attn_varlen_func, max_seqlen_q=1, max_seqlen_k=128)
    return step, tensors | {"block_table": table}


def combine_case(lengths, slots):
    parts = {"out_partial": randn(2, 128, 4, 64), "lse_partial": randn(2, 128, 4, dtype=torch.float32)}
    return flash_attn4.flash_attn_combine, parts | {"cu_seqlens": boundaries(lengths), "seqused": ints(slots)}


CASES = [fla_case, prefill_case, replay_case, varlen_case, kvcache_case]
CASES += [rotary_case, fp8_case, block_table_case, combine_case]


@pytest.mark.gpu
@pytest.mark.parametrize("forced", ["triton", ""], ids=["triton", "best"])
@pytest.mark.parametrize("case", CASES)
def test_graph_replays_with_new_lengths_and_slots(case, forced, monkeypatch):
    """Capture also fails on any read from the device."""
    monkeypatch.setenv("PLAIT_BACKEND", forced)
    (step, tensors), (_, others) = case([64, 64], [0, 1]), case([1, 127], [1, 0])
    check_graph_follows(step, tensors, others)
