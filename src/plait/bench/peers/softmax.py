"""FlashAttention 2 and cuDNN as PyTorch ships them, and FlashAttention 4."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from plait.bench.families.attention import AttentionCase, AttentionInputs
from plait.bench.families.base import Step
from plait.bench.families.ragged import RaggedCase


def _sdpa(backend: SDPBackend, case: AttentionCase, x: AttentionInputs) -> Step:
    q, k, v = (tensor.transpose(1, 2) for tensor in x)

    def step(layer: int) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=True).transpose(1, 2)

    return step


def fa2(case: AttentionCase | RaggedCase, x: Any) -> Step:
    if isinstance(case, RaggedCase):  # unlike the public function, this op aligns its mask bottom-right
        attend, longest = torch.ops.aten._flash_attention_forward, (max(case.queries), max(case.keys))
        return lambda layer: attend(*x, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False)[0]
    return _sdpa(SDPBackend.FLASH_ATTENTION, case, x)


def cudnn(case: AttentionCase, x: AttentionInputs) -> Step:
    return _sdpa(SDPBackend.CUDNN_ATTENTION, case, x)


def fa4(case: AttentionCase | RaggedCase, x: Any) -> Step:
    library = import_module("flash_attn.cute")
    if isinstance(case, RaggedCase):
        longest = {"max_seqlen_q": max(case.queries), "max_seqlen_k": max(case.keys)}
        return lambda layer: library.flash_attn_varlen_func(**x._asdict(), **longest, causal=True)[0]
    return lambda layer: library.flash_attn_func(*x, causal=case.causal)[0]
