"""causal_conv1d_fn and causal_conv1d_update."""

import pytest
import torch
from hypothesis import given, strategies
from torch.nn.functional import silu

from plait import reference
from plait.compat.sglang import causal_conv1d_fn, causal_conv1d_update
from plait.core.op import record_choices
from tests.compat.cases import assert_guards_intact, changed, check_against, composable, guarded, phrase_id, raises
from tests.composition import Composes
from tests.delta.cases import assert_same_effects, cloned, map_tensors, nans, spaced
from tests.layouts import same_bits
from tests.support import assert_close, boundaries, ints, randn

CHANNELS = 40
SLOTS, ACCEPTED = "conv_state_indices", "num_accept_tokens"
WINDOWS, ROWS = "intermediate_conv_window", "intermediate_state_indices"
CHILDREN, SIBLINGS, PARENTS = "retrieve_next_token", "retrieve_next_sibling", "retrieve_parent_token"
TREES = [[0, 0, 0, 2, 1, 3], [0, 0, 1, 1, 0, 1], [0, 0, 1, 2, 3, 4]]  # each draft's parent


def prefill(lengths=(5, 0, 2, 3, 1), slots=(4, 4, 1, -1, 0), history=3):
    return {
        "x": randn(sum(lengths), CHANNELS).T,
        "weight": randn(CHANNELS, 4),
        "bias": randn(CHANNELS),
        "conv_states": randn(5, CHANNELS, history),
        "query_start_loc": boundaries(lengths),
        "seq_lens_cpu": list(lengths),
        "cache_indices": ints(slots),
        "has_initial_state": ints([1, 1, 1, 1, 0], torch.bool),
    }


def prefill_oracle(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, **rest):
    return reference.causal_conv(
        x.T,
        weight,
        bias,
        None if conv_states is None else conv_states[..., :3],
        cu_seqlens=query_start_loc,
        slots=cache_indices,
        has_state=ints([0] * 5) if has_initial_state is None else has_initial_state,
        activation="silu" if rest.get("activation", "silu") else None,
        pad_slot=-1 if rest.get("pad_slot_id") is None else rest["pad_slot_id"],
    ).T


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"has_initial_state": None},
        {"activation": None},
        {"activation": "swish", "pad_slot_id": 1},
        {"activation": True, "pad_slot_id": None, "validate_data": True, "metadata": 1},
        {"cache_indices": lambda x: torch.cat([x, x])},
        {"conv_states": None, "cache_indices": None, "has_initial_state": None},
    ],
    ids=" ".join,
)
def test_prefill(backend, changes):
    case = changed(prefill(), changes)
    out = check_against(prefill_oracle, causal_conv1d_fn, case)
    assert (out.dtype, out.stride()) == (case["x"].dtype, case["x"].stride())


def test_prefill_uses_the_start_of_a_longer_slot(backend):
    check_against(prefill_oracle, causal_conv1d_fn, prefill(history=5))


@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (NotImplementedError, "activation='relu' is not supported", {"activation": "relu"}),
        (NotImplementedError, "seq_idx is not supported", {"seq_idx": 0}),
        (AssertionError, "must be [channels, tokens]", {"x": lambda x: x[None]}),
        (AssertionError, "channels come first in x", {"x": lambda x: x.T}),
        (AssertionError, "query_start_loc must be a tensor", {"query_start_loc": None}),
        (AssertionError, "(state is conv_states here)", {"conv_states": lambda x: x.mT}),
        (AssertionError, "holds 2 inputs", {"conv_states": lambda x: x[..., :2]}),
    ],
    ids=phrase_id,
)
def test_prefill_refusals(kind, phrase, changes):
    raises(kind, phrase, causal_conv1d_fn, changed(prefill(), changes))


def decode(tokens=6, slots=(3, -1, 0), width=4, history=3, channels=CHANNELS, dtype=torch.bfloat16):
    return {
        "x": randn(len(slots), tokens, channels, dtype=dtype).mT,
        "conv_state": randn(4, channels, history, dtype=dtype),
        "weight": randn(channels, width, dtype=dtype),
        "bias": randn(channels, dtype=dtype),
        "activation": "silu",
        SLOTS: ints(slots),
    }


def links(parents):
    """(each draft's first child, its next sibling)"""
    later = [range(draft + 1, len(parents)) for draft in range(len(parents))]
    children = [next((j for j in later[i] if parents[j] == i), -1) for i in range(len(parents))]
    siblings = [next((j for j in later[i] if i and parents[j] == parents[i]), -1) for i in range(len(parents))]
    return children, siblings


def verify(tokens=6, rows=(1, 2, 3), trees=None, **layout):
    case = decode(tokens, **layout)
    channels, width = case["weight"].shape
    case |= {WINDOWS: nans(4, tokens + 1, channels, width - 1, dtype=case["x"].dtype), ROWS: ints(rows)}
    if trees is not None:
        children, siblings = zip(*map(links, trees), strict=True)
        case |= {CHILDREN: ints(children), SIBLINGS: ints(siblings), PARENTS: torch.full_like(ints(trees), -7)}
    return case


def oracle(trees=None):
    def update(x, conv_state, weight, bias, activation, **rest):
        shape, width, accepted = x.shape, weight.shape[1], rest.get(ACCEPTED)
        x = x.double().reshape(*shape[:2], shape[2:].numel())
        out = torch.zeros_like(x)
        for request in range(len(x)):
            slot = request if rest[SLOTS] is None else int(rest[SLOTS][request])
            if slot < 0 or slot == rest.get("pad_slot_id"):
                continue
            row = -1 if WINDOWS not in rest else request if rest[ROWS] is None else int(rest[ROWS][request])
            oldest = 0 if accepted is None else int(accepted[request]) - 1
            history, after = conv_state[slot, :, oldest : oldest + width - 1].double(), []
            for draft, token in enumerate(x[request].T):
                parent = draft - 1 if trees is None else trees[request][draft]
                window = torch.cat([after[parent] if draft else history, token[:, None]], 1)
                y = (window * weight.double()).sum(1) + (0 if bias is None else bias.double())
                out[request, :, draft] = silu(y) if activation else y
                after.append(window[:, 1:])
                if row >= 0:
                    rest[WINDOWS][row, draft] = after[draft]
            kept = torch.cat([history, x[request]], 1)[:, x.shape[2] if accepted is None else 1 :]
            conv_state[slot, :, : kept.shape[1]] = kept
            if rest.get(PARENTS) is not None:
                rest[PARENTS][request, : x.shape[2]] = ints(trees[request])
        return out.view(shape)

    return update


def check(case, trees=None):
    """What an update stores are copies, so they are exact."""
    expected = cloned(case)
    want, out = oracle(trees)(**expected), causal_conv1d_update(**case)
    assert out.dtype == case["x"].dtype
    assert_close(out, want)
    assert not out[want == 0].any(), "padding must output exact zeros"
    for name, x in case.items():
        if torch.is_tensor(x):
            torch.testing.assert_close(x, expected[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} differs")
    return out


@pytest.mark.parametrize("tokens", [None, 1, 6])
def test_plain_update_is_the_native_op(backend, tokens):
    case = decode(tokens or 1)
    with record_choices() as choices:
        check(case if tokens else case | {"x": case["x"][..., 0]})
    assert [choice.op for choice in choices] == ["causal_conv"]


@pytest.mark.parametrize("build", [decode, verify])
@pytest.mark.parametrize(
    "changes",
    [
        {"activation": None, "bias": None, SLOTS: None, ROWS: None},
        {"activation": True, "pad_slot_id": 3, "validate_data": True, "metadata": 1},
        {"activation": "swish", "pad_slot_id": None},
    ],
    ids=" ".join,
)
def test_options(backend, build, changes):
    check(build() | changes)


@pytest.mark.parametrize("build", [decode, verify])
def test_update_uses_the_start_of_a_longer_slot(backend, build):
    check(build(history=5))


@pytest.mark.parametrize("tokens", [0, 1, 2, 6])
def test_chain_windows(backend, tokens):
    case = verify(tokens, rows=(1, 2, -1))
    want = reference.causal_conv(
        case["x"].mT, case["weight"], case["bias"], case["conv_state"].clone(), slots=case[SLOTS]
    )
    assert_close(check(case), want.mT)


def test_chain_windows_that_overlap_in_memory(backend):
    case = verify()
    expected, shared = cloned(case), nans(4, CHANNELS, 8, dtype=torch.bfloat16)
    oracle()(**expected)
    windows = shared.unfold(2, 3, 1).transpose(1, 2)
    causal_conv1d_update(**case | {WINDOWS: windows})
    assert same_bits(windows, expected[WINDOWS][:, :6])


@pytest.mark.parametrize("width", [1, 2, 4, 5])
def test_tree(backend, width):
    out = check(verify(trees=TREES, slots=(3, 1, 0), width=width, history=max(3, width - 1)), TREES)
    assert out.mT.is_contiguous()


def test_tree_of_padding_is_not_read(backend):
    case = verify(trees=TREES)
    case[CHILDREN][1], case[SIBLINGS][1] = 0, 99
    check(case, TREES)


def test_tree_with_nothing_to_store(backend):
    case = verify(trees=TREES)
    check(decode() | {name: case[name] for name in (CHILDREN, SIBLINGS)}, TREES)


@pytest.mark.usefixtures("backend")
@given(choices=strategies.lists(strategies.integers(0, 99), min_size=1, max_size=8))
def test_random_trees(choices):
    trees = [[choice % max(draft, 1) for draft, choice in enumerate(choices)]]
    check(verify(len(choices), rows=(2,), trees=trees, slots=(1,)), trees)


def test_tree_of_more_drafts_than_a_warp_has_threads(backend):
    trees = [[max(draft - 1, 0) // 2 for draft in range(35)]]
    check(verify(35, rows=(2,), trees=trees, slots=(1,)), trees)


def test_tree_with_channels_last_in_fp32(backend):
    case = verify(trees=TREES, channels=528, dtype=torch.float32)
    check(case | {name: case[name].mT.contiguous().mT for name in ("conv_state", WINDOWS)}, TREES)


def test_any_strides_and_int64_indices(backend):
    case = verify(trees=TREES, history=9) | {ACCEPTED: ints([7, 0, 2])}
    case = map_tensors(lambda x: spaced(x if x.is_floating_point() else x.long()), case)
    check(case, TREES)
    assert all(case[name]._base[::2].isnan().all() for name in ("conv_state", WINDOWS))


def test_index_buffers_may_be_larger_than_the_batch(backend):
    case = verify(trees=TREES)
    tables = {name: torch.nn.functional.pad(case[name], (0, 2, 0, 1)) for name in (CHILDREN, SIBLINGS, PARENTS)}
    check(case | tables | {name: case[name].repeat(2) for name in (SLOTS, ROWS)}, TREES)


def test_accepted_counts_skip_the_rejected_tokens(backend):
    """Over several steps, the kept tokens are convolved as if they alone had come."""
    case, kept, outputs, accepted = decode(4, slots=(2,), history=6), [], [], 1
    start = case["conv_state"][..., :3].clone()
    for count in (2, 4, 1, 3):
        case |= {"x": randn(1, 4, CHANNELS).mT, ACCEPTED: ints([accepted])}
        outputs.append(check(case)[..., :count])
        kept.append(case["x"][..., :count])
        accepted = count
    want = reference.causal_conv(torch.cat(kept, 2).mT, case["weight"], case["bias"], start, slots=case[SLOTS])
    assert_close(torch.cat(outputs, 2), want.mT)


def full_case(trees=TREES, accepted=(6, 0, 2), **layout):
    return verify(trees=trees, history=8, **layout) | {ACCEPTED: ints(accepted)}


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_batch_invariance(backend):
    case = full_case()
    alone = cloned(case) | {"x": case["x"][:1]}
    assert same_bits(causal_conv1d_update(**alone), causal_conv1d_update(**case)[:1])


# Each spoils the last request.
BAD_INDICES = [
    (SLOTS, 2, 4, "slots[2] is 4, but state has 4 slots"),
    (ROWS, 2, 4, "window_rows[2] is 4, but windows has 4 rows"),
    (ACCEPTED, 2, 0, "accepted[2] is 0, but must be from 1 to 6"),
    (ACCEPTED, 2, 7, "accepted[2] is 7"),
    (CHILDREN, (2, 5), 6, "first_child[2, 5] is 6, but must be a later draft of the 6"),
    (CHILDREN, (2, 3), 3, "first_child[2, 3] is 3"),
    (SIBLINGS, (2, 4), 1, "next_sibling[2, 4] is 1"),
    (SIBLINGS, (2, 1), 6, "next_sibling[2, 1] is 6"),
]
CLASHES = [(SLOTS, 2, 3, "slots[0] and slots[2] are both 3"), (ROWS, 2, 1, "window_rows[2] are both 1")]


@pytest.mark.parametrize(("name", "index", "value", "phrase"), BAD_INDICES + CLASHES, ids=phrase_id)
def test_bad_indices_are_named(backend, monkeypatch, name, index, value, phrase):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    case = full_case()
    case[name][index] = value
    raises(AssertionError, phrase, causal_conv1d_update, case)


@pytest.mark.parametrize(("name", "index", "value", "phrase"), BAD_INDICES, ids=phrase_id)
def test_unchecked_bad_index_spoils_only_its_request(unchecked_kernels, name, index, value, phrase):
    case = guarded(full_case())
    case[name][index] = value
    before, expected = cloned(case), cloned(case)
    want = oracle(TREES)(**expected | {SLOTS: ints([3, -1, -1])})
    out = causal_conv1d_update(**case)
    assert out[2].isnan().all()
    assert_close(out[:2], want[:2])
    assert_same_effects(case, expected, before, 1e-2)
    assert_guards_intact(case)


@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (NotImplementedError, "cache_seqlens is not supported", {"cache_seqlens": torch.zeros(3, dtype=torch.int32)}),
        (AssertionError, "activation is 'relu'", {"activation": "relu"}),
        (AssertionError, "channels are axis 1 of x", {"x": lambda x: x.mT}),
        (AssertionError, "conv_state must be a tensor", {"conv_state": None}),
        (AssertionError, "only one of retrieve_next_token and retrieve_next_sibling", {SIBLINGS: None}),
        (AssertionError, "(first_child is retrieve_next_token here)", {CHILDREN: lambda x: x[:, :5]}),
        (AssertionError, "at least 8 long", {"conv_state": lambda x: x[..., :7]}),
        (AssertionError, "6 tokens, but windows has 5 steps", {WINDOWS: lambda x: x[:, :5]}),
        (AssertionError, "windows is intermediate_conv_window", {WINDOWS: lambda x: x.mT}),
        (AssertionError, "windows has 2 rows, but there are 3", {WINDOWS: lambda x: x[:2], ROWS: None}),
    ],
    ids=phrase_id,
)
def test_update_refusals(kind, phrase, changes):
    raises(kind, phrase, causal_conv1d_update, changed(full_case(), changes))


class TestComposes(Composes):
    @pytest.fixture(params=["prefill", "decode", "verify"])
    def case(self, request):
        if request.param == "prefill":
            cases = prefill(), prefill((1, 4, 0, 2, 4), range(5))
            return composable(causal_conv1d_fn, *(case | {"has_initial_state": None} for case in cases))
        if request.param == "decode":
            return composable(causal_conv1d_update, decode(history=5), decode(slots=(0, 1, 2), history=5))
        others = full_case(TREES[::-1], (1, 2, 3), slots=(0, 1, 2), rows=(3, 0, 1))
        return composable(causal_conv1d_update, full_case(), others)
