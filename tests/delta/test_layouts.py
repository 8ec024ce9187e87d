"""Every op takes any strides, and writes through views into the caller's storage."""

import contextlib

import pytest
import torch
from hypothesis import given, settings, strategies

import plait
from tests.delta import cases, draft_cases
from tests.delta.cases import Heads, check, decode_case, map_tensors, prefill_case
from tests.support import DEVICE, randn

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too]

# On a GPU each example may be a new compilation.
FEW = settings(max_examples=3 if DEVICE == "cpu" else 2)
ANY_POOL = pytest.mark.gluon_too(typical=["gdn prefill", "kda prefill"])  # the Gluon decode needs contiguous slots


def one_of_each(rule, heads, **options):
    yield plait.delta_prefill, prefill_case(rule, [5, 3], slots=[2, 0], heads=heads, **options)
    yield plait.delta_decode, decode_case(rule, 2, slots=[2, 0], heads=heads, **options)


@contextlib.contextmanager
def gaps_left_alone(case):
    def count_filler(x):
        return int((x.isnan() if x.is_floating_point() else x == 1).sum())

    def count_gaps():
        return {name: count_filler(x._base) - count_filler(x) for name, x in cases.named_tensors(case).items()}

    before = count_gaps()
    yield
    assert count_gaps() == before


@ANY_POOL
def test_gaps_along_every_axis_are_left_alone(typical):
    op, case = typical
    case = map_tensors(cases.spaced, case)
    out = {} if op is plait.causal_conv else {"out": cases.spaced(case["v" if "v" in case else "x"])}
    with gaps_left_alone(case | out):
        check(op, case, lambda **case: op(**case, **out))


@ANY_POOL
@FEW
@given(random=strategies.randoms(use_true_random=True))
def test_random_strides(typical, random):
    op, case = typical
    check(op, map_tensors(lambda x: random.choice([torch.clone, cases.spaced, cases.axes_reversed])(x), case))


def spaced_but_for_slots(name, x):
    """As far as the Gluon kernels go."""
    return x.new_full((len(x), 2, *x.shape[1:]), cases.NAN)[:, 1].copy_(x) if name == "state" else cases.spaced(x)


@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_decode_with_gaps_everywhere_but_within_a_slot_of_the_pool(rule):
    case = cases.with_ring(cases.fused(decode_case(rule, 3)), 4, [0, 2, 3])
    case, out = cases.map_named(spaced_but_for_slots, case), cases.spaced(case["v"])
    with gaps_left_alone(case | {"out": out}):
        check(plait.delta_decode, case, lambda **case: plait.delta_decode(**case, out=out))


@pytest.mark.gluon_too(backend=["hopper"], name=["delta_verify", "delta_commit", "replay_flush"])
@pytest.mark.parametrize("name", draft_cases.TYPICAL)
def test_speculation_and_ring_upkeep(name, backend):
    op, case = draft_cases.typical(name)
    if op is plait.delta_verify:
        case |= {"out": torch.zeros_like(case["v"]), "drafts": draft_cases.room_for(case)}
    if backend == "hopper":
        case = cases.map_named(spaced_but_for_slots, case)
    else:
        draft_cases.check_any(op, map_tensors(cases.axes_reversed, cases.cloned(case)))
        case = map_tensors(cases.spaced, case)
    with gaps_left_alone(case):
        draft_cases.check_any(op, case)


@pytest.mark.no_gluon
@FEW
@given(
    rule=strategies.sampled_from(cases.RAW),
    key_heads=strategies.integers(1, 3),
    group=strategies.integers(1, 3),
    key_dim=strategies.integers(1, 70),
    value_dim=strategies.integers(1, 70),
)
def test_random_head_counts_and_sizes(rule, key_heads, group, key_dim, value_dim):
    # A relative error in bf16 says nothing of a few numbers, as any one of them may be a sum that cancels.
    dtype = torch.float32 if key_dim * value_dim < 16 else torch.bfloat16
    for op, case in one_of_each(rule, Heads(key_heads, key_heads * group, key_dim, value_dim), dtype=dtype):
        check(op, case)


def test_gates_as_the_halves_of_one_projection():
    for op, case in one_of_each("gdn softplus", cases.USUAL):
        g, beta = torch.cat([case["g"], case["beta"]], dim=-1).chunk(2, dim=-1)
        check(op, case | {"g": g, "beta": beta})


def test_q_k_and_v_as_slices_of_one_projection():
    for op, case in one_of_each("kda bounded", cases.SQUARE):
        q, k, v = torch.cat([case["q"], case["k"], case["v"]], dim=1).split([1, 1, 2], dim=1)
        check(op, case | {"q": q, "k": k, "v": v})


@pytest.mark.no_gluon
def test_transposed_heads_of_256():
    views = {name: randn(2, 2, 9, 256).transpose(1, 2) for name in ("q", "k", "v")}
    check(plait.delta_prefill, cases.tokens("gdn", 2, 9, heads=Heads(2, 2, 256, 256)) | views)


def test_expanded_inputs():
    for op, case in one_of_each("kda", cases.USUAL):
        check(op, case | {name: case[name][..., :1].expand_as(case[name]) for name in ("g", "beta")})


def test_pool_with_a_gap_after_each_slot():
    for op, case in one_of_each("gdn", Heads(4, 8, 128, 128)):
        storage = randn(3, 135_168, dtype=torch.float32)
        gaps = storage[:, 131_072:].clone()
        check(op, case | {"state": storage[:, :131_072].view(3, 8, 128, 128)})
        assert torch.equal(storage[:, 131_072:], gaps)
