"""Keys and values in e4m3. The reference reads the same bytes, so the usual tolerances hold."""

import pytest
import torch

import plait
from plait import reference
from tests.layouts import same_bits
from tests.softmax import cases
from tests.softmax.cases import DIM, E4M3, HEADS, KV_HEADS, check, every_option, in_fp8, run, scales
from tests.support import DEVICE, ints, randn

pytestmark = pytest.mark.usefixtures("backend")

CACHES = ("k_cache", "v_cache")
portable = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)


@pytest.mark.parametrize("shape", [None, (), (1,), (KV_HEADS,), (2, KV_HEADS)], ids=str)
def test_every_shape_of_scale(shape):
    check(in_fp8(cases.decode([17, 3]), shape))


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_one_scale_alone_and_of_any_sign(name):
    check(in_fp8(cases.decode([20]), None) | {name: torch.tensor([-1.5, 0.0], device=DEVICE)})


def test_packed_prefill_with_every_option():
    case = in_fp8(cases.packed([40, 1], [100, 9]), (2, KV_HEADS)) | every_option()
    check(case | {"q": torch.cat([case["q"], randn(2, HEADS, DIM)])})  # rows of no request have no scale


def test_dense_keys_whose_unused_rows_hold_nan():
    case = cases.dense(2, 3, 40) | {"first_key": ints([2, 0]), "seqused_k": ints([40, 31])}
    for name in "kv":
        case[name][0, :2] = case[name][1, 31:] = torch.nan
    check(in_fp8(case, (2, KV_HEADS)))


@pytest.mark.parametrize(("dim", "value_dim", "page_size"), [(128, 128, 1), (192, 128, 64), (256, 256, 528)])
def test_head_and_page_sizes(dim, value_dim, page_size):
    check(in_fp8(cases.decode([70], dim=dim, value_dim=value_dim, page_size=page_size)))


def test_fp16_queries_on_the_formats_whole_range():
    case = cases.decode([130])
    case |= {name: (case[name] * 150).clamp(-448, 448) for name in CACHES} | {"q": case["q"].half()}
    check(in_fp8(case, None) | {"k_scale": scales() / 150, "v_scale": scales() / 150}, num_splits=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_number_is_read_exactly(dtype):
    """A query with a single key returns its value."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    v = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(E4M3).view(2, 1, KV_HEADS, DIM)
    q, k = randn(2, 2, 1, KV_HEADS, DIM, dtype=dtype)
    assert torch.equal(plait.attention(q, k.to(E4M3), v).double(), reference.attention(q, k.to(E4M3), v))


def test_nan_in_a_used_row_is_not_hidden():
    case = cases.dense(2, 1, 5)
    case["v"][1, 3] = torch.nan
    out = run(in_fp8(case))[0]
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


def check_append(case):
    expected = case | {name: case[name].clone() for name in CACHES}
    reference.append_kv(**expected)
    plait.append_kv(**case)
    for name in CACHES:
        assert same_bits(case[name], expected[name])


@pytest.mark.parametrize("shape", [None, (3, KV_HEADS)], ids=str)
@portable
def test_append_quantises(shape):
    check_append(in_fp8(cases.appended([18, 0, 1], [14, 3, 0]), shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@portable
def test_append_rounds_and_saturates_every_16_bit_number(dtype):
    numbers = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    k = numbers.masked_fill(numbers.isnan(), 0).view(1, 64, 1, 1024)
    caches = {name: torch.zeros_like(k, dtype=E4M3) for name in CACHES}
    check_append({"k": k, "v": k, "page_table": ints([[0]]), "cache_seqlens": ints([0]), "v_scale": scales()} | caches)
    assert caches["k_cache"].float().abs().max() == 448


@portable
def test_append_keeps_nan():
    case = in_fp8(cases.appended([1], [1]))
    case["k"][0, 1, 5] = torch.nan
    plait.append_kv(**case)
    assert case["k_cache"].float()[case["page_table"][0, 0], 1].isnan().nonzero().tolist() == [[1, 5]]


@portable
def test_append_copies_fp8():
    case = in_fp8(cases.appended([18, 1], [14, 0]), None)
    check_append(case | {name: case[name].to(E4M3) for name in "kv"})
