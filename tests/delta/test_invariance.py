"""In batch-invariant mode, a request's bits depend neither on its batch nor on where its prompt is cut."""

from itertools import pairwise

import pytest
import torch

import plait
from tests.delta import cases, draft_cases
from tests.delta.cases import Heads, check, cloned
from tests.delta.long_cases import check_long, long_case
from tests.layouts import same_bits
from tests.support import DEVICE, boundaries, ints

pytestmark = pytest.mark.usefixtures("kernels")

RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded", "kda"])
PER_TOKEN = ("q", "k", "v", "g", "beta", "x")
# On a GPU: long enough to be split outside this mode, and enough requests to fill it.
LONG, MANY = (2100, 150) if DEVICE == "cuda" else (200, 14)
DECODE_HEADS = Heads(2, 4, 128, 128) if DEVICE == "cuda" else None


@pytest.fixture(autouse=True)
def invariant():
    with plait.batch_invariant():
        yield


def some_requests(case, requests):
    """A copy of a packed batch with only these requests, and the rows that they had."""
    bounds = case["cu_seqlens"].tolist()
    spans = [range(*bounds[request : request + 2]) for request in requests]
    rows = [row for span in spans for row in span]
    batch = {name: case[name][rows] for name in PER_TOKEN if name in case}
    batch |= {name: case[name][requests] for name in ("slots", "has_state")}
    return cloned(case | batch | {"cu_seqlens": boundaries(map(len, spans))}), rows


def check_any_batch(op, case, batches, checker):
    whole = cloned(case)
    expected = checker(whole)
    for requests in batches:
        batch, rows = some_requests(case, requests)
        assert same_bits(op(**batch), expected[rows]), f"an output differs in {requests}"
        slots = batch["slots"]
        assert same_bits(batch["state"][slots], whole["state"][slots]), f"a state differs in {requests}"


@pytest.mark.gluon_too
@RULES
def test_prefill_alone_and_in_any_batch(rule):
    lengths = [5, LONG, 0, 70, 1] + [3] * (MANY if DEVICE == "cuda" else 0)
    check_any_batch(plait.delta_prefill, long_case(rule, lengths), [[1], [3], [4], [4, 3, 2, 0]], check_long)


@pytest.mark.gluon_too
@RULES
def test_prompt_cut_at_multiples_of_64(rule):
    case = long_case(rule, [LONG])
    whole = cloned(case)
    expected, outs = plait.delta_prefill(**whole), []
    for start, end in pairwise([0, 64, LONG // 64 * 64, LONG]):
        piece = {name: case[name][start:end] for name in PER_TOKEN if name in case}
        outs.append(plait.delta_prefill(**case | piece | {"cu_seqlens": boundaries([end - start])}))
    assert same_bits(torch.cat(outs), expected)
    assert same_bits(case["state"], whole["state"])


@pytest.mark.gluon_too
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_prompt_resumed_from_a_snapshot(rule):
    case = long_case(rule, [LONG])
    plain, whole = cloned(case), cases.with_outputs(cloned(case), [2])
    expected = plait.delta_prefill(**plain)
    assert same_bits(plait.delta_prefill(**whole), expected), "asking for states changed the output"
    case["state"][1] = whole["snapshot"].states[0]
    rest = {name: case[name][128:] for name in PER_TOKEN if name in case}
    assert same_bits(plait.delta_prefill(**case | rest | {"cu_seqlens": boundaries([LONG - 128])}), expected[128:])
    assert same_bits(case["state"], plain["state"])


def check_any_requests(step, case):
    """`step(case)` returns its results, which have a row for each request."""
    whole = cloned(case)
    expected = step(whole)
    assert all(x.isfinite().all() for x in expected)
    for requests in ([2], [3], list(range(len(case["q"]) // 4, -1, -1))):
        batch = cases.only_requests(case, requests)
        for x, want in zip(step(batch), expected, strict=True):
            assert same_bits(x, want[requests]), f"a result differs in {requests}"
        slots, wanted = batch["slots"], cases.named_tensors(whole)
        for name, x in cases.named_tensors(batch).items():
            assert not cases.is_per_slot(name) or same_bits(x[slots], wanted[name][slots]), (
                f"{name} differs in {requests}"
            )


def with_every_cursor(case):
    return cases.with_ring(case, 4, [request % 4 for request in range(len(case["q"]))])


@pytest.mark.gluon_too(pool=["fp32", "bf16", "ring", "fused", "fused ring"])
@pytest.mark.parametrize("pool", ["fp32", "bf16", "key first", "ring", "fused", "fused ring"])
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_decode_alone_and_in_any_batch(rule, pool):
    case = cases.decode_case(rule, 4 if DEVICE == "cpu" and "fused" in pool else MANY, heads=DECODE_HEADS)
    if pool == "bf16":
        case["state"] = case["state"].bfloat16()
    elif pool == "key first":
        case["state"] = case["state"].mT.contiguous().mT
    case = cases.fused(case) if "fused" in pool else case
    case = with_every_cursor(case) if "ring" in pool else case
    check(plait.delta_decode, cloned(case))
    check_any_requests(lambda case: [plait.delta_decode(**case)], case)


def speculative_batch(rule, ring):
    requests = range(MANY if DEVICE == "cuda" else 4)
    trees = [draft_cases.TREES[request % 3] for request in requests]
    case = cases.fused(draft_cases.verify_case(rule, trees, heads=DECODE_HEADS))
    case["last"] = ints([request % 5 for request in requests])
    return with_every_cursor(case) if ring else case


@pytest.mark.gluon_too(kernels=["hopper"])
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_verify_commit_and_advance_alone_and_in_any_batch(rule, ring):
    def step(case):
        out, drafts = draft_cases.speculate(**case)
        return [out, *drafts]

    check_any_requests(step, speculative_batch(rule, ring))


def test_packed_verify_and_its_snapshots_alone_and_in_any_batch():
    def step(case):
        lengths = (case.pop("last") + 1).tolist()
        out, _ = plait.delta_verify(**draft_cases.pack(case, lengths))
        return [torch.stack([rows[-1] for rows in out.split(lengths)]), case["snapshots"].nan_to_num()]

    check_any_requests(step, draft_cases.with_snapshots(speculative_batch("kda bounded", ring=True)))


@pytest.mark.gluon_too(kernels=["hopper"])
@pytest.mark.parametrize("rule", cases.FINAL)
def test_flush_and_reset_alone_and_in_any_batch(rule):
    def step(case):
        plait.replay_flush(case["state"], case["ring"], case["slots"])
        plait.replay_reset(case["ring"], case["slots"])
        return [case["state"][case["slots"]]]

    check_any_requests(step, with_every_cursor(cases.decode_case(rule, MANY, heads=DECODE_HEADS)))


def test_conv_alone_and_in_any_batch():
    case = cases.conv_case([5, 70, 1, 0, 2], dtype=torch.float32)  # 16 bits would hide most differences
    check_any_batch(plait.causal_conv, case, [[1], [2], [4, 3, 0]], lambda case: check(plait.causal_conv, case))


@pytest.mark.parametrize(("requests", "channels"), [(3, 200), (MANY, 520)], ids=["few", "many"])
def test_conv_of_one_token_dense_or_packed(requests, channels):
    case = cases.conv_case([1] * requests, channels=channels, dtype=torch.float32)
    dense = {name: x for name, x in cloned(case).items() if name != "cu_seqlens"}
    assert same_bits(plait.causal_conv(**dense), plait.causal_conv(**case))


@pytest.mark.parametrize("dim", [40, 128])
def test_norm_alone_and_in_any_batch(dim):
    case = cases.norm_case(MANY, 3, dim, dtype=torch.float32)
    expected = check(plait.gated_norm, case)
    for tokens in ([0], [MANY - 1], [7, 2, 5]):
        assert same_bits(plait.gated_norm(case["x"][tokens], case["z"][tokens], case["weight"]), expected[tokens])
