"""fused_sigmoid_gating_delta_rule_update."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import softplus

import plait
from plait import reference
from plait.compat.sglang import fused_sigmoid_gating_delta_rule_update as update
from plait.reference.recurrence import Inputs, final_values, step
from tests.compat.cases import (
    HV,
    K,
    V,
    assert_guards_intact,
    changed,
    check_against,
    composable,
    guarded,
    inputs,
    phrase_id,
    raises,
)
from tests.composition import Composes
from tests.delta.cases import GROUPED, RAW, SMALL, SQUARE, assert_same_effects, cloned, map_tensors, nans, pool, spaced
from tests.layouts import same_bits
from tests.support import DEVICE, assert_close, boundaries, ints

POOL, BUFFER, ROWS = "initial_state_source", "intermediate_states_buffer", "intermediate_state_indices"
SLOTS, PARENTS = "initial_state_indices", "retrieve_parent_token"
RINGS = ("replayssm_rawv", "replayssm_rawk", "replayssm_g", "replayssm_beta")
TREES = [[-1, 0, 0, 2, 1], [7, 0, 1, 1, 0], [0, 0, 1, 0, 3]]  # the root's entry is never read


def decode(rule, lengths=(3, 1, 2), slots=(3, -1, 0), spare=0, dense=False, heads=SMALL, dtype=torch.bfloat16):
    """The arguments as SGLang's backends pass them, on a pool with a slot to spare."""
    axes = (len(lengths), lengths[0]) if dense else (1, sum(lengths) + spare)
    (q, k, v, a, b), options = inputs(rule, *axes, heads=heads, dtype=dtype)
    A_log, dt_bias, lower_bound = options["gate"]
    return {
        "A_log": A_log,
        "a": a.flatten(2).flatten(0, 1),
        "dt_bias": dt_bias.flatten(),
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "q": q,
        "k": k,
        "v": v,
        "b": b.flatten(0, 1),
        POOL: pool(len(lengths) + 1, heads),
        SLOTS: ints(slots),
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": None if dense else boundaries(lengths),
        "is_kda": rule.startswith("kda"),
        "lower_bound": lower_bound,
    }


def verify(rule="kda bounded", lengths=(5, 4, 5), slots=(3, -1, 0), rows=(1, 3, 0), trees=None, **layout):
    case = decode(rule, lengths, slots, **layout)
    buffer = nans(len(lengths) + 1, 6, *case[POOL].shape[1:])
    case |= {"disable_state_update": True, BUFFER: buffer, ROWS: ints(rows), "cache_steps": 5}
    return case if trees is None else case | {PARENTS: ints(trees)}


def with_ring(case, length=3):
    slots, value_heads, value_dim, key_dim = case[POOL].shape
    rings = (
        nans(slots, value_heads, length, value_dim, dtype=torch.bfloat16),
        nans(slots, case["k"].shape[2], length, key_dim, dtype=torch.bfloat16),
        nans(slots, value_heads, length, *([key_dim] if case["is_kda"] else [])),
        nans(slots, value_heads, length),
    )
    return case | {"disable_state_update": True, "cache_ring": True} | dict(zip(RINGS, rings, strict=True))


def oracle(A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b, cu_seqlens, **rest):
    bias = dt_bias.double().reshape(v.shape[2], -1)
    x = a.double().reshape(*v.shape[:2], *bias.shape) + bias
    rate, bound = A_log.double().exp().reshape(-1, 1), rest["lower_bound"]
    g = -rate * softplus(x, softplus_beta, softplus_threshold) if bound is None else bound * (rate * x).sigmoid()
    raw = Inputs(q, k, v, g, b.reshape(v.shape[:3]))
    final = final_values(raw, None, "sigmoid", rest["use_qk_l2norm_in_kernel"], rest.get("scale"))
    spans = [(row, 0, v.shape[1]) for row in range(len(v))]
    if cu_seqlens is not None:
        spans = [(0, *span) for span in pairwise(cu_seqlens.tolist())]
    out, buffer, parents = torch.zeros_like(final.v), rest.get(BUFFER), rest.get(PARENTS)
    for request, (row, start, end) in enumerate(spans):
        slot = -1 if rest[POOL] is None or start == end else int(rest[SLOTS][request])
        place = -1 if buffer is None else request if rest[ROWS] is None else int(rest[ROWS][request])
        S = rest[POOL][slot].double() if slot >= 0 else out.new_zeros(*v.shape[2:], k.shape[3])
        for draft in range(end - start):
            token = (row, start + draft)
            if draft and parents is not None and place >= 0:
                S = buffer[place, parents[request, draft]].double()
            S, out[token], _ = step(S, *(each[token] for each in final))
            if place >= 0:
                buffer[place, draft] = S
            if rest.get("cache_ring") and slot >= 0 and draft < rest[RINGS[0]].shape[2]:
                for name, values in zip(RINGS, (v, k, final.g.squeeze(-1), final.beta.squeeze(-1)), strict=True):
                    rest[name][slot, :, draft] = values[token]
        if slot >= 0 and not rest.get("disable_state_update"):
            rest[POOL][slot] = S
    return out


def check(case):
    out = check_against(oracle, update, case)
    assert out.dtype == case["q"].dtype
    return out


@pytest.mark.parametrize("rule", RAW)
def test_decode_is_a_prefill_whose_padding_runs_from_zero(backend, rule):
    case = decode(rule, (3, 1, 0, 2), (3, -1, 3, 0), spare=35)
    q, k, v, state = case["q"], case["k"], case["v"], case[POOL].clone()
    want = reference.delta_prefill(
        *(q, k, v, case["a"].view(1, -1, HV, *([K] if case["is_kda"] else [])), case["b"][None], state),
        cu_seqlens=case["cu_seqlens"],
        slots=case[SLOTS],
        gate=plait.Gate(case["A_log"], case["dt_bias"], case["lower_bound"]),
        beta_gate="sigmoid",
        compute_padding=True,
    )
    assert_close(check(case), want)
    assert_close(case[POOL], state)


@pytest.mark.parametrize("tokens", [1, 3])
def test_dense_batch(backend, tokens):
    check(decode("gdn softplus", [tokens] * 3, dense=True))


def test_one_token_each_at_model_size_on_a_16_bit_pool(backend):
    case = decode("kda bounded", (1, 1, 1), heads=SQUARE)
    check(case | {POOL: case[POOL].bfloat16()})


def test_many_tokens_in_fp32_without_a_pool_or_a_norm(backend):
    case = decode("gdn softplus", (12,), (9,), dtype=torch.float32)
    check(case | {POOL: None, "use_qk_l2norm_in_kernel": False, "k": 0.2 * case["k"], "scale": 0.3})


@pytest.mark.parametrize("rule", ["gdn softplus", "kda softplus"])
@pytest.mark.parametrize(("beta", "threshold"), [(1.0, 0.5), (3.0, 1.0)])
def test_softplus_arguments(backend, rule, beta, threshold):
    case = decode(rule) | {"softplus_beta": beta, "softplus_threshold": threshold}
    check(case | {"dt_bias": case["dt_bias"] + 5})


@pytest.mark.parametrize("shape", [(1, -1, HV * K), (1, -1, HV, K)], ids=["3D", "4D"])
def test_other_shapes_of_the_gates(backend, shape):
    changes = {"a": lambda a: a.view(shape), "b": lambda b: b[None], "A_log": lambda x: x.view(1, 1, HV, 1)}
    check(changed(decode("kda bounded"), changes))


@pytest.mark.parametrize(("lengths", "spare"), [((), 0), ((), 3), ((0, 0), 0), ((0, 0), 3)], ids=str)
def test_no_work(backend, lengths, spare):
    check(decode("kda bounded", lengths, range(len(lengths)), spare))


def test_chain_snapshots(backend):
    check(verify("gdn softplus", rows=(1, 3, -1)))


@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_each_draft_of_a_tree_is_the_end_of_its_path(backend, rule):
    case = verify(rule, trees=TREES)
    out, path = check(case), [0, 2, 3]
    alone = {name: case[name][:, path] for name in "qkv"} | {name: case[name][path] for name in "ab"}
    alone = case | alone | {"cu_seqlens": boundaries([3]), BUFFER: None, PARENTS: None, "disable_state_update": False}
    assert_close(out[:, path], oracle(**alone))
    assert_close(case[BUFFER][1, 3], case[POOL][3])


def test_tree_without_a_row_runs_as_a_chain(backend):
    check(verify(lengths=(1, 4, 1), rows=(1, -1, 0), trees=[TREES[0], [9] * 5, TREES[2]]))


def test_tree_continues_from_rounded_snapshots_and_updates_the_pool(backend):
    case = verify(trees=TREES) | {"disable_state_update": False}
    case[BUFFER] = case[BUFFER].half()
    unrounded = cloned(case) | {BUFFER: case[BUFFER].double()}
    oracle(**unrounded)
    want = cloned(case)
    oracle(**want)
    update(**case)
    assert (case[POOL] - want[POOL]).norm() < 0.3 * (unrounded[POOL] - want[POOL]).norm()


def test_index_buffers_may_be_longer_than_the_batch(backend):
    check(verify(lengths=(3, 1, 1), slots=(3, -1, 0, 3), rows=(1, 3, 0, 1, 99), trees=[*TREES, [9] * 5]))


def test_requests_may_share_a_slot_that_is_only_read(backend):
    check(verify(lengths=(2, 1, 1), slots=(2, 2, 2)))


def test_padding_may_share_a_row(backend):
    case = verify(lengths=(2, 1, 1), slots=(2, -1, -1), rows=(0, 3, 3))
    want = oracle(**cloned(case))
    assert_close(update(**case), want)


def test_dense_snapshots_without_rows(backend):
    check(verify(lengths=(2, 2, 2), dense=True) | {ROWS: None})


@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_ring_keeps_the_tokens_that_fit(backend, rule):
    check(with_ring(decode(rule, (4, 1, 2), heads=GROUPED)))


def test_rings_are_left_alone_without_the_flag(backend):
    check(with_ring(decode("kda bounded")) | {"cache_ring": False, "disable_state_update": False})


def test_any_strides_and_int64_indices(backend):
    case = map_tensors(lambda x: spaced(x if x.is_floating_point() else x.long()), with_ring(verify(trees=TREES)))
    check(case | {"disable_state_update": False})
    assert all(case[name]._base[::2].isnan().all() for name in (POOL, BUFFER, *RINGS))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("requests", [10, 60, 300])
def test_every_choice_of_tiles(requests, tokens):
    check(decode("kda bounded", [tokens] * requests, range(requests), heads=SQUARE))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_batch_invariance(backend):
    requests = 300 if DEVICE == "cuda" else 1
    case = decode("kda bounded", [2] + [3] * requests, range(requests + 1), heads=SQUARE)
    alone = {name: case[name][:, :2] for name in "qkv"} | {name: case[name][:2] for name in "ab"}
    alone = cloned(case) | alone | {"cu_seqlens": boundaries([2])}
    with plait.batch_invariant():
        assert same_bits(update(**alone), update(**case)[:, :2])
    assert same_bits(alone[POOL][0], case[POOL][0])


# Each spoils the last request.
BAD_INDICES = [
    ({SLOTS: [3, -1, 4]}, "slots[2] is 4, but state has 4 slots"),
    ({ROWS: [1, 3, 4]}, "snapshot_rows[2] is 4, but snapshots has 4 rows"),
    ({"cu_seqlens": [0, 5, 7, 14]}, "request 2 has 7 tokens, but snapshots has 6 steps"),
    ({"cu_seqlens": [0, 5, 8, 14]}, "request 2 has 6 tokens, but parents has 5 columns"),
    ({"cu_seqlens": [0, 5, 9, 15]}, "cu_seqlens[3] is 15"),
    ({PARENTS: [*TREES[:2], [0, 0, 1, 3, 0]]}, "parents[2, 3] is 3, but must be from 0 to 2"),
    ({PARENTS: [*TREES[:2], [0, 0, 1, 0, -1]]}, "parents[2, 4] is -1"),
]
CLASHES = [
    ({ROWS: [1, 3, 1]}, "snapshot_rows[0] and snapshot_rows[2] are both 1"),
    ({ROWS: [1, 1, 0]}, "snapshot_rows[0] and snapshot_rows[1] are both 1"),
    ({SLOTS: [3, -1, 3]}, "slots[0] and slots[2] are both 3"),
]


def with_indices(changes):
    return with_ring(verify(trees=TREES)) | {name: ints(values) for name, values in changes.items()}


@pytest.mark.parametrize(("changes", "phrase"), BAD_INDICES + CLASHES, ids=phrase_id)
def test_bad_indices_are_named(backend, monkeypatch, changes, phrase):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    raises(ValueError, phrase, update, with_indices(changes))


@pytest.mark.parametrize(("changes", "phrase"), BAD_INDICES, ids=phrase_id)
def test_unchecked_bad_index_spoils_only_its_request(unchecked_kernels, changes, phrase):
    case = guarded(with_indices(changes) | {"disable_state_update": False})
    before, expected, start = cloned(case), cloned(case), int(case["cu_seqlens"][2])
    want = oracle(**expected | {"cu_seqlens": case["cu_seqlens"][:3]})
    out = update(**case)
    assert out[:, start:].isnan().all()
    assert_close(out[:, :start], want[:, :start])
    assert_same_effects(case, expected, before, 0)
    assert_guards_intact(case)


def test_unchecked_boundaries_never_overlap(unchecked_kernels):
    case = decode("kda bounded", (3, 1, 4), (3, 1, 0)) | {"cu_seqlens": ints([1, 5, 2, 7])}
    before, expected = cloned(case), cloned(case)
    want = oracle(**expected | {"cu_seqlens": ints([1, 5])})
    out = update(**case)
    assert out[:, 5:7].isnan().all()
    out[:, 5:7] = 0
    assert_close(out, want)
    assert_same_effects(case, expected, before, 0)


@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (NotImplementedError, "match_cutedsl_decode is not supported", {"match_cutedsl_decode": True}),
        (NotImplementedError, "retrieve_parent_token without intermediate_states_buffer", {BUFFER: None}),
        (AssertionError, "scale must be positive", {"scale": 0.0}),
        (AssertionError, "per-layer ring views", {"replayssm_g": lambda g: g[None]}),
        (AssertionError, "cache_ring needs replayssm_rawv", {"replayssm_beta": None}),
        (
            ValueError,
            f"a has shape [14, {HV * K}], but must have a row of {HV}",
            {"is_kda": False, "cache_ring": False},
        ),
        (ValueError, f"b has shape [{HV}, 14]", {"b": lambda b: b.T}),
        (ValueError, "softplus_beta is 0.0, but must be positive", {"softplus_beta": 0}),
        (ValueError, "needs both A_log and dt_bias", {"dt_bias": None}),
        (ValueError, "(state is initial_state_source here)", {POOL: lambda x: x.mT}),
        (ValueError, "snapshots is intermediate_states_buffer", {BUFFER: lambda x: x[0]}),
        (ValueError, "slots is initial_state_indices", {SLOTS: lambda x: x[:2]}),
        (ValueError, "snapshots has 2 rows, but there are 3 requests", {ROWS: None, BUFFER: lambda x: x[:2]}),
        (ValueError, "but snapshots has 6 steps", {"cu_seqlens": None}),
        (ValueError, "ring is given, but state is not", {POOL: None}),
        (ValueError, f"with value_dim = {V}", {"replayssm_rawv": lambda x: x[..., 1:]}),
    ],
    ids=phrase_id,
)
def test_refusals(kind, phrase, changes):
    raises(kind, phrase, update, changed(with_indices({}), changes))


class TestComposes(Composes):
    @pytest.fixture
    def case(self):
        first = verify(lengths=(3, 1), slots=(2, -1), rows=(1, 0), trees=TREES[:2])
        other = verify(lengths=(0, 3), slots=(0, 1), rows=(0, 2), trees=TREES[1:], spare=1)
        return composable(update, with_ring(first) | {"disable_state_update": False}, with_ring(other))
