"""In batch-invariant mode, a request's bits depend neither on its batch nor on where its prompt is cut."""

from itertools import pairwise

import pytest
import torch

import plait
from tests.delta import cases
from tests.delta.cases import Heads, check, cloned
from tests.delta.long_cases import check_long, long_case
from tests.layouts import same_bits
from tests.support import DEVICE, boundaries

pytestmark = pytest.mark.usefixtures("kernels")

RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded", "kda"])
PER_TOKEN = ("q", "k", "v", "g", "beta", "x")
# On a GPU: long enough to be split outside this mode, and enough requests to fill it.
LONG, MANY = (2100, 150) if DEVICE == "cuda" else (200, 14)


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


@pytest.mark.parametrize("pool", ["fp32", "bf16", "key first", "ring"])
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_decode_alone_and_in_any_batch(rule, pool):
    case = cases.decode_case(rule, MANY, heads=Heads(2, 4, 128, 128) if DEVICE == "cuda" else None)
    if pool == "bf16":
        case["state"] = case["state"].bfloat16()
    elif pool == "key first":
        case["state"] = case["state"].mT.contiguous().mT
    elif pool == "ring":
        case = cases.with_ring(case, 4, [request % 4 for request in range(MANY)])
    whole = cloned(case)
    expected = check(plait.delta_decode, whole)
    for requests in ([2], [3], list(range(MANY // 4, -1, -1))):
        batch = cloned(case) | {name: case[name][requests] for name in (*PER_TOKEN, "slots") if name in case}
        written = [(batch["state"], whole["state"])]
        if ring := batch.get("ring"):
            batch["ring"] = ring._replace(cursor=ring.cursor[requests], flush=ring.flush[requests])
            written += zip(ring[:3], whole["ring"][:3], strict=True)
        assert same_bits(plait.delta_decode(**batch), expected[requests])
        assert all(same_bits(x[batch["slots"]], want[batch["slots"]]) for x, want in written)


def test_conv_alone_and_in_any_batch():
    case = cases.conv_case([5, 70, 1, 0, 2], dtype=torch.float32)  # 16 bits would hide most differences
    check_any_batch(plait.causal_conv, case, [[1], [2], [4, 3, 0]], lambda case: check(plait.causal_conv, case))


def test_conv_of_one_token_dense_or_packed():
    case = cases.conv_case([1, 1, 1], dtype=torch.float32)
    dense = {name: x for name, x in cloned(case).items() if name != "cu_seqlens"}
    assert same_bits(plait.causal_conv(**dense), plait.causal_conv(**case))


@pytest.mark.parametrize("dim", [40, 128])
def test_norm_alone_and_in_any_batch(dim):
    case = cases.norm_case(MANY, 3, dim, dtype=torch.float32)
    expected = check(plait.gated_norm, case)
    for tokens in ([0], [MANY - 1], [7, 2, 5]):
        assert same_bits(plait.gated_norm(case["x"][tokens], case["z"][tokens], case["weight"]), expected[tokens])
