"""The arguments with which SGLang's `fa3` backend attends to its cache."""

import torch

from tests.hosts.sglang.host import DTYPE
from tests.support import DEVICE, boundaries, ints, randn

TOKENS = 400  # in the cache, whose pages have one each


def paged(queries, keys, dim=256, heads=8, latent=False):
    cache = randn(TOKENS, 1, 1, 576 if latent else 2 * dim, dtype=DTYPE)
    v_cache, k_cache = cache.split([512, 64] if latent else dim, -1)
    q = randn(sum(queries), heads, 576 if latent else dim, dtype=DTYPE)
    return {
        "q": q[..., 512:] if latent else q,
        "qv": q[..., :512] if latent else None,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": torch.stack([torch.randperm(TOKENS) for _ in keys]).to(DEVICE, torch.int32),
        "cache_seqlens": ints(keys),
        "cu_seqlens_q": boundaries(queries),
        "cu_seqlens_k_new": boundaries(keys),  # which SGLang passes without any new keys
        "max_seqlen_q": max(queries),
        "softmax_scale": 0.05,
        "causal": True,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "num_splits": 0,
        "scheduler_metadata": ints([0]),
        "ver": 3,
    }
