"""A small batch has the merge fold a request's leaves, and a large one its blocks. The bits must not differ."""

import random

import pytest
import torch

import plait
from tests.layouts import same_bits
from tests.softmax import cases
from tests.softmax.batches import by_request, check_any_batch, some_requests
from tests.softmax.cases import every_option, in_fp8, run
from tests.support import ON_HOPPER, ints

pytestmark = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")

# Between them they have a single leaf, a single segment, a short last leaf, and every tier of the merge.
KEYS = [40, 130, 300, 700, 1100, 2048, 3000, 5000, 9000, 17_000, 40_000]


@pytest.fixture(autouse=True)
def invariant_kernels():
    with plait.use_backend("hopper"), plait.batch_invariant():
        yield


def batches(requests):
    """Each request alone, and then ever more of them, which moves the end of each block's share."""
    dice = random.Random(0)
    yield from ([request] for request in range(requests))
    yield from (dice.choices(range(requests), k=size) for size in (2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233))
    yield from ([request] * size for request in (3, 5, 7) for size in (9, 23, 37, 71, 150))


def build(kind, queries):
    if kind.startswith("latent"):
        case = cases.latent(queries, KEYS, int(kind.split()[1]))
    elif kind == "every option":
        case = cases.paged(queries, KEYS, 6, 128, kv_heads=1) | every_option(6, left=16_500)
    elif kind.startswith("group"):
        case = cases.paged(queries, KEYS, int(kind.split()[1]), 256, kv_heads=1)
    else:
        case = cases.paged(queries, KEYS, 16, int(kind.split()[0]))
    return (in_fp8(case, case["k_cache"].shape[2:3]) if "fp8" in kind else case) | {"causal": True}


KINDS = ["256", "256 fp8", "64", "every option"]
LATENT_KINDS = ["latent 8", "latent 12", "latent 12 fp8", "latent 32", "latent 32 fp8"]


@pytest.mark.parametrize("kind", [*KINDS, "group 16", "group 16 fp8", *LATENT_KINDS])
def test_decodes_and_drafts_in_any_batch(kind):
    """Batches of decodes alone get smaller tiles than those with drafts."""
    check_any_batch(build(kind, [1] * len(KEYS)), batches(len(KEYS)))
    check_any_batch(build(kind, [2, 1, 4, 1, 3, 1, 4, 2, 1, 2, 1]), batches(len(KEYS)))


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_on_a_long_prefix_in_any_batch(kind):
    """Alone, a chunk's leaves are spread over the GPU. In a crowd they are a chain for one block."""
    check_any_batch(build(kind, [20, 130, 1, 33, 17, 40, 9, 70, 17, 150, 21]), batches(len(KEYS)))


def test_padding_beside_a_chain_is_zero_though_its_keys_are_not_finite():
    case = cases.dense(40, 60, 17_000) | {"seqused_q": ints([50] * 40), "causal": True}
    case["k"][::2, 100] = torch.nan
    alone = {name: case[name][1:2] for name in ("q", "k", "v", "seqused_q")}
    (out, lse), expected = run(case), cases.check(case | alone)[0]
    assert same_bits(out[1], expected[0])
    assert not out[:, 50:].any()
    assert (lse[..., 50:] == -torch.inf).all()


def test_long_latent_requests():
    """Under a window their tiles see different steps, and some see nothing of a leaf. The last is never cut."""
    case = cases.latent([70, 1, 9, 1, 300], [3000, 5000, 2000, 900, 400], 32) | {"causal": True, "window": (700, None)}
    check_any_batch(case, [[0], [2], [0, 1, 2], [0] * 2 + [3] * 7, [2, 0, 1] * 3, [4], [4, 2]])


@pytest.mark.parametrize(("kind", "queries"), [("256", 1), ("latent 32", 1), ("256", 9)])
def test_a_bad_page_spoils_a_relayed_or_chained_segment(kind, queries, monkeypatch):
    monkeypatch.delenv("PLAIT_CHECK", raising=False)
    case = some_requests(build(kind, [queries] * len(KEYS)), [8] * 71)
    expected = run(case)[0].unflatten(0, (71, -1))
    case["page_table"][::2, 1] = -1
    out = run(case)[0].unflatten(0, (71, -1))
    assert out[::2].isnan().all()
    assert same_bits(out[1::2], expected[1::2])


def test_a_graph_of_calls_that_reuse_their_batons():
    """No call may find a flag that the call before raised."""
    case = build("256", [1] * len(KEYS))
    expected = by_request(case, cases.check(case))
    orders = [random.Random(size).choices(range(9), k=size) for size in (60, 90, 61, 91)]
    calls = [some_requests(case, order) for order in orders]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [run(call) for call in calls * 3]
    for _ in range(5):
        graph.replay()
        for order, (out, _) in zip(orders * 3, results, strict=True):
            assert same_bits(out, torch.cat([expected[request][0] for request in order]))
