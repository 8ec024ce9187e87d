"""The Hopper kernels, forced, on batches large enough to fill the GPU. A test's batches share its compiled kernels."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import plait
from plait import reference
from plait.softmax.options import FAR
from tests.layouts import same_bits
from tests.softmax import cases
from tests.softmax.cases import assert_matches, every_option, in_fp8, run
from tests.support import ON_HOPPER, assert_close, ints, randn

pytestmark = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")

SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


@pytest.fixture(autouse=True)
def forced():
    with plait.use_backend("hopper"):
        yield


@pytest.fixture(params=["wide", "narrow"])
def either_kernel(request, monkeypatch):
    """Each must be right on any batch, since the host chooses without seeing the lengths."""
    choice = (32, FAR) if request.param == "narrow" else (32, -1)
    monkeypatch.setattr("plait.softmax.hopper.choices.choose_kernels", lambda call: choice)


def check(case, **native_only):
    """Row by row too, since a few wrong rows would vanish in the norm of a large batch."""
    result, expected = run(case, **native_only), run(case, reference)
    assert_matches((result[0].to(case["q"].dtype), result[1]), expected)
    assert ((result[0] - expected[0]).norm(dim=-1) <= 2e-2 * expected[0].norm(dim=-1)).all()


def batches():
    """(queries, keys): mixed, with empty requests; few queries on many keys, which are split; more jobs than blocks."""
    dice = random.Random(0)
    many = [dice.choice([0, 1, 1, 4, 37, 130]) for _ in range(140)]
    yield [300, 1, 0, 5, 129, 7], [300, 700, 9, 0, 1000, 3]
    yield [40, 1], [9000, 130]
    yield many, [queries + dice.randrange(200) for queries in many]


@pytest.mark.parametrize(("dim", "value_dim"), SIZES)
def test_packed(either_kernel, dim, value_dim):
    for lengths in batches():
        case = cases.packed(*lengths, 6, 2, dim, value_dim)
        check(case | {"causal": True})
    check(cases.packed([700, 3], [400, 2000], 6, 2, dim, value_dim) | {"window": (150, 70)})


@pytest.mark.parametrize(("group", "dim", "dtype"), [(1, 192, torch.bfloat16), (8, 256, torch.float16), (8, 64, None)])
def test_whole_tiles_touch_only_their_own_rows(group, dim, dtype):
    """With these groups the copy engine moves queries and outputs. Without a dtype the output is fp32."""
    value_dim = 128 if dim == 192 else dim
    case = cases.packed([300, 64, 0, 129], [300, 700, 9, 100], 2 * group, 2, dim, value_dim, dtype or torch.bfloat16)
    case |= {"seqused_q": ints([290, 64, 0, 5]), "causal": True}
    case["q"][290:300] = torch.nan
    buffer = torch.full((500, 2 * group + 1, value_dim + 16), 7.0, dtype=dtype, device="cuda")
    check(case, out=buffer[:493, :-1, :value_dim])
    buffer[:493, :-1, :value_dim] = 7.0
    assert (buffer == 7.0).all()


def test_a_graph_of_calls_that_reuse_their_scratch():
    """The merge starts before its parts are written, and must not take those of the call before."""
    case, lengths = (
        cases.decode([6000] * 3, 8, 128),
        [ints([6000 >> shift, 5 + 900 * shift, 300]) for shift in range(6)],
    )
    expected = [run(case | {"cache_seqlens": used}, reference) for used in lengths]
    run(case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [run(case | {"cache_seqlens": used}) for used in lengths * 3]
    for _ in range(5):
        graph.replay()
        for result, wanted in zip(results, expected * 3, strict=True):
            assert_matches(result, wanted)


@pytest.mark.parametrize(("page_size", "dim"), [(1, 256), (16, 256), (64, 128), (528, 128), (784, 256), (24, 64)])
def test_paged_with_every_option(either_kernel, page_size, dim):
    for lengths in batches():
        case = cases.paged(*lengths, 6, dim, kv_heads=1, page_size=page_size) | every_option(6, left=5000)
        check(case | {"first_key": case["cache_seqlens"] // 7})


@pytest.mark.parametrize(("dim", "value_dim", "page_size"), [(128, 128, 1), (192, 128, 64), (256, 256, 16)])
def test_an_fp8_cache(either_kernel, dim, value_dim, page_size):
    for lengths in batches():
        case = cases.paged(*lengths, 4, dim, value_dim=value_dim, page_size=page_size)
        check(in_fp8(case, (len(lengths[0]), 2)) | {"causal": True})


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_fp8_with_queries_beyond_the_range_of_fp16(either_kernel, size):
    case = in_fp8(cases.paged([40, 1], [300, 130], 4, 256), (2, 2))
    check(case | {"seqused_q": ints([30, 1]), "q": case["q"] * size, "scale": 0.06 / size, "causal": True})


@pytest.mark.parametrize(("heads", "fp8"), [(12, False), (32, False), (12, True)])
def test_latent(heads, fp8):
    for lengths in (([1] * 3, [5000, 0, 70]), ([1] * 150, range(1, 600, 4)), ([4, 9, 1], [900, 9, 300])):
        case = cases.latent(*lengths, heads) | {"causal": True}
        check(in_fp8(case, (1,)) if fp8 else case)


@pytest.mark.parametrize(("heads", "queries"), [(8, 4), (6, 2), (96, 1)])
def test_a_requests_bits_do_not_depend_on_the_rows_of_a_tile(heads, queries):
    """A batch with one token for each request gets smaller tiles than the request alone."""
    case = cases.paged([queries, 0, 0, 0][:queries], [5000, 9, 9, 9][:queries], heads, 128, kv_heads=1)
    alone = case | {"cu_seqlens_q": ints([0, queries]), "causal": True}
    alone |= {name: case[name][:1] for name in ("page_table", "cache_seqlens")}
    with plait.batch_invariant():
        check(alone)
        assert same_bits(run(case | {"causal": True})[0], run(alone)[0])


@pytest.mark.parametrize("num_splits", [None, 1, 5])
def test_decode_of_uneven_lengths(num_splits):
    for lengths in ([30_000], [20_000] + [300] * 20, list(range(300)), [64] * 66 + [65] * 66, [200, 0, 70] * 50):
        check(cases.decode(lengths, 8, 128), num_splits=num_splits)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("requests", "queries", "keys"),
    [(2, 1, 100), (2, 1, 3000), (40, 1, 2100), (90, 2, 4200), (2, 200, 200), (2, 40, 3000), (16, 40, 30_000)],
)
def test_scratch_is_not_overrun(requests, queries, keys, invariant, monkeypatch):
    """Each allocation of the call is the start of a larger one, whose rest must stay as it is."""
    case, guards = cases.paged([queries] * requests, [keys] * requests), []

    def guarded(like, *shape, dtype=None):
        shape = torch.Size(shape[0] if isinstance(shape[0], tuple) else shape)
        memory = torch.full((shape.numel() + 2**16,), 7, dtype=dtype or like.dtype, device=like.device)
        guards.append(memory[shape.numel() :])
        return memory[: shape.numel()].view(shape)

    with monkeypatch.context() as patch, plait.batch_invariant(invariant):
        patch.setattr(torch.Tensor, "new_empty", guarded)
        run(case)
    assert len(guards) >= 5
    assert all((guard == 7).all() for guard in guards)


def test_padded_queries(either_kernel):
    case = cases.dense(4, 200, 2500) | {"seqused_q": ints([1, 200, 0, 77]), "seqused_k": ints([2500, 600, 9, 80])}
    check(case | {"causal": True})
    check(case | {"causal": True}, num_splits=3)


def test_idle_rows_are_zero_beside_a_value_that_is_not_finite(either_kernel):
    case = cases.dense(2, 12, 8) | {"seqused_q": ints([3, 12]), "seqused_k": ints([8, 8]), "causal": True}
    case["v"][:, 0] = torch.inf
    out = run(case)[0]
    assert same_bits(out[0, 3:], torch.zeros_like(out[0, 3:]))
    assert same_bits(out[1, :4], torch.zeros_like(out[1, :4]))


def test_scores_that_keep_rising(either_kernel):
    """Some rows of a warp must be rescaled at every step, some now and then, and some never."""
    case = cases.dense(1, 256, 2048)
    case["k"][..., 0] = torch.linspace(0, 16, 2048)[:, None]
    case["q"][..., 0] = randn(256, cases.HEADS) * 30
    check(case)


def test_a_bad_page_spoils_its_request_in_a_whole_step(either_kernel, monkeypatch):
    monkeypatch.delenv("PLAIT_CHECK", raising=False)
    case = cases.paged([40, 40], [3000, 3000])
    expected = run(case, reference)[0]
    case["page_table"][1, 100] = 2**31 - 1
    out = run(case)[0]
    assert out[40:].isnan().all()
    assert_close(out[:40], expected[:40])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "value_dim"), SIZES[1:])
def test_error_is_near_cudnns(dim, value_dim, dtype):
    for queries, sharpness in ((1024, 1), (1024, 3), (1024, 10), (1, 1), (1, 10)):
        q, k = randn(2, queries, 8, dim, dtype=dtype) * sharpness, randn(2, 1024, 2, dim, dtype=dtype)
        v, causal = randn(2, 1024, 2, value_dim, dtype=dtype), queries > 1
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            theirs = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
        expected = reference.attention(q, k, v, causal=causal)
        ours = plait.attention(q, k, v, causal=causal)
        assert (ours - expected).norm() <= 1.5 * (theirs.transpose(1, 2) - expected).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_soft_cap_adds_no_error(either_kernel, dtype):
    """A cap multiplies the error of its tanh. The portable kernel's is exact to fp32."""
    for cap, sharpness in ((30.0, 1), (50.0, 3), (50.0, 10), (30.0, 30)):
        case = cases.packed([200], [1024], 8, 2, 128, dtype=dtype) | {"softcap": cap}
        case["q"] *= sharpness
        expected, ours = run(case, reference)[0], run(case)[0]
        with plait.use_backend("triton"):
            assert (ours - expected).norm() <= 1.5 * (run(case)[0] - expected).norm()
