"""Prefills of thousands of tokens, and what they are checked against."""

import torch

import plait
from tests.delta import cases
from tests.support import assert_close


def long_case(rule, lengths, **options):
    """About half of a state survives 512 tokens, so a fault in one piece of a split request shows in the next."""
    case = cases.prefill_case(rule, lengths, **options)
    if "gate" in case:
        case["gate"].dt_bias.sub_(5)
        case["beta"].sub_(2.5)
    else:
        case["g"].mul_(0.02)
        case["beta"].mul_(0.2)
    return case


def in_fp32(**case):
    """delta_prefill on the torch backend, which takes a chunk at a time where the reference takes a token."""
    with plait.use_backend("torch"):
        return plait.delta_prefill(**case | {name: case[name].float() for name in ("q", "k", "v", "g", "beta")})


def check_long(case, function=None):
    """`cases.check`, and the same bound on every stretch of about 64 tokens, where a short fault cannot hide."""
    wanted = []

    def oracle(**case):
        wanted.append(in_fp32(**case))
        return wanted[0]

    out = cases.check(plait.delta_prefill, case, function, oracle)
    actual, expected = (x.cpu().flatten(0, -3) for x in (out, wanted[0]))
    stretches = max(1, len(actual) // 64)
    for stretch, want in zip(*(torch.tensor_split(x, stretches) for x in (actual, expected)), strict=True):
        assert_close(stretch, want)
    return out
