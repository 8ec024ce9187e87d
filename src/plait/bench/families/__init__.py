"""The benchmark's cases, by family."""

import random
from dataclasses import replace

import torch

from plait.bench.families.attention import AttentionCase, PagedDecodeCase
from plait.bench.families.base import Case
from plait.bench.families.decode import DecodeCase
from plait.bench.families.prefill import PrefillCase
from plait.bench.families.residual import ResidualCase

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
    *(DecodeCase("gdn", 16, 32, batch, dtype) for batch, dtype in _POOLS),
    *(DecodeCase("kda", 32, 32, batch, dtype) for batch, dtype in _POOLS),
    *(DecodeCase("kda", 32, 32, batch, dtype, ring=16) for batch, dtype in _POOLS),
    *(ResidualCase(tokens, nvb) for tokens in (1, 64, 4096) for nvb in (1, 4, 8)),
    *(
        AttentionCase(*heads, batch, length, causal)
        for heads in ((16, 2, 256, 256), (32, 8, 128, 128), (32, 32, 192, 128))
        for batch, length in ((2, 8192), (8, 2048))
        for causal in (True, False)
    ),
    PagedDecodeCase(16, 2, 256, 256, 1, 32768),
    PagedDecodeCase(16, 2, 256, 256, 64, 4096),
)
FAMILIES = tuple(dict.fromkeys(case.family for case in CASES))

# Cases whose time per token should stay near that of an easier one.
BASELINES = {
    case: replace(case, lengths=_LONG) for case in CASES if isinstance(case, PrefillCase) and case.lengths == _LONGEST
} | {case: replace(case, gate="bounded") for case in _UNBOUNDED + _NO_DECAY}


def cases(family: str) -> list[Case]:
    if family not in FAMILIES:
        raise ValueError(f"cases: {family!r} is not a family of timed cases: use one of {', '.join(FAMILIES)}")
    return [case for case in CASES if case.family == family]
