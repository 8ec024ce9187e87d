"""Offsets beyond 32 bits and batches beyond a grid axis. Each test stays under 12 GB and checks a sample of rows."""

import pytest
import torch

import plait
from plait import reference
from tests.softmax.cases import DIM, HEADS, KV_HEADS, assert_matches, check, run
from tests.support import DEVICE, assert_close, ints, randn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True),
]

LIMIT = 2**31  # elements
ROWS = LIMIT // 8192 + 256  # of 64 heads of size 128


def device_randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def sample(count):
    return [0, count // 2, count - 2, count - 1]


def test_packed_query_rows():
    """The first request crosses the limit, and the second starts beyond it."""
    q, (k, v) = device_randn(ROWS, 64, 128), randn(2, 40, 8, 128)
    keys = {"k": k, "v": v, "cu_seqlens_k": ints([0, 25, 40])}
    out, lse = run({"q": q, "cu_seqlens_q": ints([0, ROWS - 1, ROWS])} | keys)
    rows = sample(ROWS)
    assert_matches((out[rows], lse[:, rows]), run({"q": q[rows], "cu_seqlens_q": ints([0, 3, 4])} | keys, reference))


def test_dense_query_rows():
    batch = ROWS // 128
    case = {"q": device_randn(batch, 128, 64, 128), "k": device_randn(batch, 5, 8, 128)}
    case["v"] = device_randn(batch, 5, 8, 128)
    rows = sample(batch)
    assert_matches([x[rows] for x in run(case)], run({name: x[rows] for name, x in case.items()}, reference))


def test_packed_key_rows():
    tokens = LIMIT // (KV_HEADS * DIM) + 100
    k, v = (device_randn(tokens, KV_HEADS, DIM) for _ in range(2))
    keys = {"cu_seqlens_k": ints([0, tokens - 50, tokens]), "first_key": ints([tokens - 130, 0])}
    check({"q": randn(6, HEADS, DIM), "k": k, "v": v, "cu_seqlens_q": ints([0, 3, 6])} | keys)


def test_pages():
    pages = LIMIT // (16 * KV_HEADS * DIM) + 2
    k_cache, v_cache = (torch.zeros(pages, 16, KV_HEADS, DIM, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    q, (k, v) = randn(1, 1, HEADS, DIM), randn(2, 1, 40, KV_HEADS, DIM)
    table = ints([[pages - 1, 0, pages - 2]])
    plait.append_kv(k, v, k_cache, v_cache, table, ints([0]))
    assert torch.equal(v_cache[-1], v[0, :16])
    assert_close(plait.paged_attention(q, k_cache, v_cache, table, ints([40])), reference.attention(q, k, v))


@pytest.mark.parametrize(("parts", "tokens"), [(1, ROWS), (3, ROWS // 2)], ids=["rows", "parts"])
def test_merge(parts, tokens):
    outs, lses = device_randn(parts, tokens, 64, 128), device_randn(parts, 64, tokens, dtype=torch.float32)
    out, lse = plait.merge_attention(outs, lses)
    rows = sample(tokens)
    assert_matches((out[rows], lse[:, rows]), reference.merge_attention(outs[:, rows], lses[..., rows]))


@pytest.mark.parametrize(("requests", "heads"), [(2048, 32), (1024, 64), (66000, 1)])
def test_many_requests(requests, heads):
    """Appends a token to every request, then decodes it."""
    pool = {name: device_randn(requests, 16, heads, DIM) for name in ("k_cache", "v_cache")}
    table, lengths = ints(range(requests)).flip(0)[:, None], ints(range(requests)) % 16
    q, k, v = device_randn(3, requests, 1, heads, DIM)
    plait.append_kv(k, v, **pool, page_table=table, cache_seqlens=lengths)
    assert torch.equal(pool["k_cache"][table[:, 0], lengths], k[:, 0])
    batch = {"q": q, "page_table": table, "cache_seqlens": lengths + 1}
    out, lse = run(pool | batch, num_splits=2)
    rows = sample(requests)
    expected = run(pool | {name: x[rows] for name, x in batch.items()}, reference)
    assert_matches((out[rows], lse[rows]), expected)
    assert_close(plait.merge_attention([out, out], [lse, lse])[0][rows], expected[0])


@pytest.mark.parametrize(("requests", "heads"), [(2048, 32), (1024, 64)])
def test_many_packed_prefills(requests, heads):
    q, k, v = device_randn(3, requests, 3, heads, DIM)
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints(range(0, 3 * requests + 1, 3)))
    out = plait.attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **bounds, causal=True)
    rows = sample(requests)
    assert_close(out.view(q.shape)[rows], reference.attention(q[rows], k[rows], v[rows], causal=True))
