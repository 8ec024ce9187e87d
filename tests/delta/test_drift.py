"""4,096 steps of each way to decode, against the float64 recurrence. Without a GPU there are fewer, on small heads.

Errors are taken head by head. One key head has random keys and the other repeats one, and each has four value heads:
with no decay, and with weak, medium and strong decay.
"""

import math

import pytest
import torch

import plait
from plait import reference
from plait.reference.recurrence import Inputs, final_values, step
from tests.delta import cases, draft_cases
from tests.support import DEVICE, TOLERANCE, assert_close, ints

pytestmark = pytest.mark.gluon_too

PATHS = pytest.mark.parametrize("path", ["plain", "fused", "ring", "verify", "verify on a ring"])
RULES = pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
HEADS = torch.arange(8)
UNDECAYED, STRONG, REPEATED = HEADS % 4 == 0, HEADS % 4 == 3, HEADS >= 4
# Of the ratio of two errors that differ only in their random roundings. One that never fades is a single sample.
NOISE = torch.where(UNDECAYED & REPEATED, 0.06, 0.03)
PARENTS, PATH, COUNTS = [-1, 0, 0, 2], [0, 2, 3], [3, 1, 2, 0, 3, 2, 3]  # draft 1 is always rejected


def sequence(rule, path, dtype, full):
    """One request's tokens, [1, steps, ...], and an empty state."""
    steps, heads = (4096, cases.Heads(2, 8, 128, 128)) if full else (512, cases.Heads(2, 8, 24, 40))
    case = cases.tokens(rule, 1, steps, heads=heads, dtype=dtype) | {"state": cases.pool(1, heads).zero_()}
    case["k"][:, :, 1] = case["k"][:, :1, 1].clone()
    # Either gate makes about -decay of these. The weak one settles within the first quarter of the steps.
    decays = [1e-30, 8 / steps, 0.05, 3.0] * 2
    A_log, dt_bias, lower_bound = case["gate"]
    A_log.zero_()
    dt_bias.view(8, -1).copy_(torch.tensor([math.log(decay / -(lower_bound or -1)) for decay in decays])[:, None])
    return cases.fused(case) if path == "fused" else case


def recurrence(case, stored=torch.float64):
    """The outputs [steps, heads, value_dim] and the last state, if the state is rounded to `stored` at each step."""
    q, k, v, g, beta = (case[name][0] for name in ("q", "k", "v", "g", "beta"))
    if conv := case.get("conv"):
        x = torch.cat([x.flatten(1) for x in (q, k, v)], dim=1)[None].cpu()  # tiny steps are faster on the CPU
        y = reference.causal_conv(x, conv.weight.cpu(), conv.bias.cpu(), conv.state.cpu().clone())[0].to(DEVICE)
        q, k, v = (
            part.view(x.shape) for part, x in zip(y.split(cases.channel_counts(case), 1), (q, k, v), strict=True)
        )
    state, outs = case["state"][0].double(), []
    for token in zip(*final_values(Inputs(q, k, v, g, beta), case["gate"], "sigmoid", True, None), strict=True):
        state, out, _ = step(state, *token)
        state = state.to(stored).double()
        outs.append(out)
    out, norm = torch.stack(outs), case.get("norm")
    return out if norm is None else reference.gated_norm(out, norm.z[0], norm.weight), state


def split_tokens(case, index):
    """A case for each row of `index`, which picks its tokens."""
    tokens = {name: x[0, index] for name, x in cases.named_tensors(case).items() if name in draft_cases.PER_TOKEN}
    return (cases.replaced(case, dict(zip(tokens, row, strict=True))) for row in zip(*tokens.values(), strict=True))


def decoded(case):
    outs = []
    for each in split_tokens(case, torch.arange(case["q"].shape[1])[:, None]):
        outs.append(plait.delta_decode(**each))
        if "ring" in case:
            plait.replay_advance(case["ring"], case["slots"])
    return torch.cat(outs)


def speculated(case):
    steps, done, rounds, counts = case["q"].shape[1], 0, [], []
    while done < steps:
        rounds.append([[done, done + 99, done + 1, done + 2]])
        counts.append(min(COUNTS[len(counts) % len(COUNTS)], steps - done))
        done += counts[-1]
    lasts, case = ints([[[-1, *PATH][count]] for count in counts]), case | {"parents": ints([PARENTS])}
    each_round = zip(split_tokens(case, torch.tensor(rounds) % steps), lasts, strict=True)
    outs = torch.cat([draft_cases.speculate(**each, last=last)[0] for each, last in each_round])
    return outs[:, PATH][torch.arange(len(PATH)) < torch.tensor(counts)[:, None]]


def served(case, path, d=torch.float32, k=torch.float32):
    """The outputs and the last state, as for `recurrence`."""
    case = cases.cloned(case) | {"slots": ints([0])}
    if "ring" in path:
        ring = cases.with_ring(case, 16, [0])["ring"]
        case["ring"] = ring._replace(d=ring.d.to(d), k=ring.k.to(k))
    out = speculated(case) if "verify" in path else decoded(case)
    if "ring" in path:
        plait.replay_flush(case["state"], case["ring"], case["slots"])
    return out, case["state"][0]


def errors(out, want):
    """The relative error of each head."""
    return ((out - want).square().sum((0, 2)) / want.square().sum((0, 2))).sqrt().cpu()


def typical_errors(out, want):
    """Its geometric mean over the steps, which is steady even though a norm magnifies a few steps' errors."""
    return ((out - want).norm(dim=2) / want.norm(dim=2)).log().mean(0).exp().cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@RULES
@PATHS
def test_an_fp32_pool_does_not_drift(path, rule, dtype, full):
    case = sequence(rule, path, dtype, full)
    (out, state), (want, want_state) = served(case, path), recurrence(case)
    quarters = list(zip(out.chunk(4), want.chunk(4), strict=True))
    for quarter in quarters:
        assert errors(*quarter).max() < TOLERANCE[dtype], errors(*quarter)
    for head, want_head in zip(state, want_state, strict=True):
        assert_close(head, want_head, TOLERANCE[dtype])
    # From the second quarter to the last, a random walk of errors grows by 1.53 and a steady drift by 2.3.
    # Without decay the first cannot be avoided in directions that no key takes: all but one if the key repeats, and
    # the channels that a convolution's SiLU keeps near zero.
    uncorrected = UNDECAYED & (REPEATED | (path == "fused"))
    growth = typical_errors(*quarters[3]) / typical_errors(*quarters[1])
    assert (growth < torch.where(uncorrected, 1.9, 1.3)).all(), growth


def against_rounding_each_step(path, rule, full, **ring_dtypes):
    """Each head's error on a bf16 pool, as a multiple of that of the recurrence with its state and outputs rounded."""
    case, measure = sequence(rule, path, torch.bfloat16, full), typical_errors if path == "fused" else errors
    want, rounded = recurrence(case)[0], recurrence(case, torch.bfloat16)[0].bfloat16()
    out, _ = served(case | {"state": case["state"].bfloat16()}, path, **ring_dtypes)
    assert errors(out, want)[STRONG].max() < TOLERANCE[torch.bfloat16]
    return measure(out, want) / measure(rounded, want)


@RULES
@PATHS
def test_a_bf16_pool_is_no_worse_than_rounding_the_state_at_each_step(path, rule, full):
    """On the smallest ring that allows it. fp16 has three more bits than bf16, and range enough for unit keys."""
    ratios = against_rounding_each_step(path, rule, full, d=torch.bfloat16, k=torch.float16)
    assert (ratios < 1 + NOISE).all(), ratios
    if path in ("plain", "fused"):  # they do exactly that
        assert (ratios > 1 - NOISE).all(), ratios


@RULES
@pytest.mark.parametrize("path", ["ring", "verify on a ring"])
def test_a_ring_with_bf16_keys_is_no_worse_unless_the_decay_is_strong(path, rule, full):
    ratios = against_rounding_each_step(path, rule, full, d=torch.bfloat16, k=torch.bfloat16)
    assert (ratios < 1 + NOISE)[~STRONG].all(), ratios
    assert (ratios < math.sqrt(2)).all(), ratios  # two roundings in place of one
    if not (ratios < 1 + NOISE).all():
        pytest.xfail(f"under strong decay a state is its last record, whose d and k are both rounded: {ratios[STRONG]}")
