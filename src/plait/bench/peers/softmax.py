"""FlashAttention 2 and cuDNN as PyTorch ships them, and FlashAttention 4."""

from importlib import import_module

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from plait.bench.families.attention import AttentionCase, AttentionInputs
from plait.bench.families.base import Step


def _sdpa(backend: SDPBackend, case: AttentionCase, x: AttentionInputs) -> Step:
    q, k, v = (tensor.transpose(1, 2) for tensor in x)

    def step(layer: int) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=True).transpose(1, 2)

    return step


def fa2(case: AttentionCase, x: AttentionInputs) -> Step:
    return _sdpa(SDPBackend.FLASH_ATTENTION, case, x)


def cudnn(case: AttentionCase, x: AttentionInputs) -> Step:
    return _sdpa(SDPBackend.CUDNN_ATTENTION, case, x)


def fa4(case: AttentionCase, x: AttentionInputs) -> Step:
    attend = import_module("flash_attn.cute").flash_attn_func
    return lambda layer: attend(*x, causal=case.causal)[0]
