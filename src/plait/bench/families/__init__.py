"""The cases of single layers, by family."""

import random
from dataclasses import replace
from typing import Literal

import torch

from plait.bench.families.attention import AttentionCase
from plait.bench.families.base import Case
from plait.bench.families.decode import RING, DecodeCase
from plait.bench.families.host import HostCase
from plait.bench.families.paged import (
    LATENT_PAGE_SIZE,
    Fp8DecodeCase,
    LatentDecodeCase,
    PagedDecodeCase,
    PagedPrefillCase,
)
from plait.bench.families.prefill import PrefillCase
from plait.bench.families.ragged import RaggedCase, RaggedLatentCase
from plait.bench.families.residual import ResidualCase, ResidualFormCase
from plait.bench.families.residual_pass import ResidualPassCase
from plait.bench.families.step import StepCase
from plait.bench.families.verify import VerifyCase

MIXED = (1300, 547, 2048, 963, 271, 3063)
_BATCHES_OF_8192 = ((8192,), MIXED, (1024,) * 8)
_RAGGED = {
    "ragged 256x1-64": tuple(random.Random(0).choices(range(1, 65), k=256)),
    "ragged 8192+63x1": (8192, *(1,) * 63),
}
_LONG, _LONGEST = (16384,), (131072,)
_UNBOUNDED = [
    PrefillCase("kda", heads, heads, lengths, gate=gate)
    for gate in ("unbounded", "unbounded strong")
    for heads, lengths in ((32, (8192,)), (32, (1024,) * 8), (96, (8192,)), (12, (16384,)))
]
_NO_DECAY = [PrefillCase("gdn", 2, 8, (32768,), gate="no decay"), PrefillCase("kda", 12, 12, (16384,), gate="no decay")]
_POOLS = [(batch, torch.float32) for batch in (1, 8, 64, 256)] + [(batch, torch.bfloat16) for batch in (64, 256)]
_HEADS: list[tuple[Literal["gdn", "kda"], int, int]] = [
    ("gdn", 16, 32),
    ("kda", 32, 32),
    ("gdn", 4, 8),
    ("kda", 12, 12),
]
_CHAIN_OF_4 = (-1, 0, 1, 2)
_TREE_OF_8 = (-1, 0, 0, 1, 1, 2, 3, 3)  # 4 deep
_TREE_OF_16 = (-1, 0, 0, 0, 1, 1, 2, 3, 4, 4, 5, 6, 8, 8, 10, 12)  # 6 deep
_DRAFTS = [(batch, parents) for parents in (_CHAIN_OF_4, _TREE_OF_8) for batch in (1, 8, 64)] + [(64, _TREE_OF_16)]
_SINGLE = [DecodeCase(*heads, 1, torch.float32, ring) for ring in (0, RING) for heads in _HEADS[:2]]
_RESIDUAL_FORMS: tuple[Literal["plain", "add", "add write"], ...] = ("plain", "add", "add write")
_GQA = ((16, 2, 256), (32, 8, 128))
_PACKED = RaggedCase("packed-attention", "mixed causal", 16, 2, 256, MIXED, MIXED)
_PAGED_PREFILLS = {  # each with the same work unpaged
    PagedPrefillCase(heads, kv_heads, dim, dim, 8, 2048, True, page_size): AttentionCase(
        heads, kv_heads, dim, dim, 8, 2048, True
    )
    for heads, kv_heads, dim in _GQA
    for page_size in (1, 16, 64, 528)
}
_SERVING = {  # the queries and keys of each request
    "512 on 32768": ((512,), (32768,)),
    "2048+48x1+15x4": ((2048, *(1,) * 48, *(4,) * 15), (2048, *(4096,) * 63)),
}
_FULL_DECODE = PagedDecodeCase(16, 2, 256, 256, 64, 4096)
_RANDOM_KEYS = tuple(map(random.Random(0).randrange, [200] * 50, [8000] * 50))
_SAME_KEYS = (
    replace(_FULL_DECODE, page_size=1),
    Fp8DecodeCase(16, 2, 256, 256, 64, 4096),
    RaggedCase("paged-decode", "uneven", 16, 2, 256, (1,) * 64, (131072, *(2081,) * 32, *(2080,) * 31)),
)

CASES: tuple[Case, ...] = (
    *(PrefillCase("gdn", 16, 32, lengths) for lengths in _BATCHES_OF_8192),
    PrefillCase("gdn", 16, 64, (8192,)),
    PrefillCase("gdn", 2, 8, (32768,)),
    PrefillCase("gdn", 16, 32, (512,)),
    *(PrefillCase("gdn", 16, 32, lengths, label=label) for label, lengths in _RAGGED.items()),
    *(PrefillCase("gdn", 16, 32, lengths) for lengths in (_LONG, _LONGEST)),
    *(PrefillCase("kda", 32, 32, lengths) for lengths in _BATCHES_OF_8192),
    PrefillCase("kda", 96, 96, (8192,)),
    PrefillCase("kda", 12, 12, (16384,)),
    PrefillCase("kda", 32, 32, (512,)),
    *(PrefillCase("kda", 32, 32, lengths, label=label) for label, lengths in _RAGGED.items()),
    *(PrefillCase("kda", 32, 32, lengths) for lengths in (_LONG, _LONGEST)),
    *_UNBOUNDED,
    *_NO_DECAY,
    *(DecodeCase(*heads, batch, dtype, ring) for ring in (0, RING) for heads in _HEADS for batch, dtype in _POOLS),
    *(StepCase(DecodeCase(*heads, batch, torch.float32)) for heads in _HEADS for batch in (1, 8, 64, 256)),
    *(StepCase(DecodeCase(*heads, batch, torch.float32, RING)) for heads in _HEADS[:2] for batch in (8, 64, 256)),
    *(
        VerifyCase(DecodeCase(*heads, batch, torch.float32, ring), parents)
        for ring in (0, RING)
        for heads in _HEADS[:2]
        for batch, parents in _DRAFTS
    ),
    *(HostCase(case) for case in _SINGLE),
    *(HostCase(StepCase(case)) for case in _SINGLE),
    *(ResidualCase(tokens, nvb) for tokens in (1, 64, 4096) for nvb in (1, 4, 8)),
    *(ResidualFormCase(4096, nvb, form=form) for form in _RESIDUAL_FORMS for nvb in (*range(1, 9), 16)),
    *(ResidualFormCase(tokens, nvb, form="separate") for tokens in (1, 64, 4096) for nvb in (1, 4, 8)),
    *(ResidualPassCase(tokens, shared) for tokens in (1, 64, 512, 4096) for shared in (False, True)),
    *(
        AttentionCase(*heads, batch, length, causal)
        for heads in ((16, 2, 256, 256), (32, 8, 128, 128), (32, 32, 192, 128))
        for batch, length in ((2, 8192), (8, 2048))
        for causal in (True, False)
    ),
    _PACKED,
    *_PAGED_PREFILLS,
    *(RaggedCase("paged-prefill", label, *heads, *lengths) for heads in _GQA for label, lengths in _SERVING.items()),
    PagedDecodeCase(16, 2, 256, 256, 1, 32768),
    _FULL_DECODE,
    *_SAME_KEYS,
    RaggedCase("paged-decode", "64x4096 q4", 16, 2, 256, (4,) * 64, (4096,) * 64),
    *(PagedDecodeCase(heads, kv_heads, dim, dim, 8, 2048) for heads, kv_heads, dim in _GQA),
    *(RaggedCase("paged-decode", "50 random", *heads, (1,) * 50, _RANDOM_KEYS) for heads in _GQA),
    RaggedCase("paged-decode", "50 random q4", 16, 2, 256, (4,) * 50, _RANDOM_KEYS),
    *(
        LatentDecodeCase(heads, 1, 576, 512, batch, keys, page_size=LATENT_PAGE_SIZE)
        for batch, keys in ((64, 4096), (8, 2048))
        for heads in (12, 32)
    ),
    *(
        RaggedLatentCase("latent-decode", "50 random", heads, 1, 576, (1,) * 50, _RANDOM_KEYS, 512)
        for heads in (12, 32)
    ),
)

# Cases whose time per token should stay near that of an easier one.
BASELINES = {
    case: replace(case, lengths=_LONG) for case in CASES if isinstance(case, PrefillCase) and case.lengths == _LONGEST
} | {case: replace(case, gate="bounded") for case in _UNBOUNDED + _NO_DECAY}

# For each case with a ring, the same work without one.
WITHOUT_RING: dict[Case, Case] = {
    **{case: replace(case, ring=0) for case in CASES if isinstance(case, DecodeCase) and case.ring},
    **{
        case: replace(case, bare=replace(case.bare, ring=0))
        for case in CASES
        if isinstance(case, (StepCase, VerifyCase)) and case.bare.ring
    },
}
# For each fused step, its recurrence alone.
BARE: dict[Case, Case] = {case: case.bare for case in CASES if isinstance(case, StepCase)}
# For each pass with a ResidualBank, the same reads as separate calls.
UNSHARED: dict[Case, Case] = {
    case: replace(case, shared=False) for case in CASES if isinstance(case, ResidualPassCase) and case.shared
}
# For attention on other layouts, the plain case whose rate it should come near or pass.
PLAIN: dict[Case, Case] = {_PACKED: AttentionCase(16, 2, 256, 256, 8, 2048, True)}
PLAIN.update([*_PAGED_PREFILLS.items(), *((case, _FULL_DECODE) for case in _SAME_KEYS)])
