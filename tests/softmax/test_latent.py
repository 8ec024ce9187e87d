"""`qv`, which makes the values a part of the keys, and values of size 512."""

import pytest
import torch

import plait
from plait import reference
from tests.layouts import relaid, same_bits
from tests.softmax import cases
from tests.softmax.cases import assert_matches, check, every_option, in_fp8, latent, run, with_qv
from tests.support import ints, randn

portable = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)


def test_the_reference_attends_to_keys_and_values_joined():
    case = with_qv(cases.packed([3, 1], [9, 4], value_dim=24))
    joined = {"q": torch.cat([case["q"], case["qv"]], -1), "k": torch.cat([case["k"], case["v"]], -1), "qv": None}
    torch.testing.assert_close(run(case, reference), run(case | joined, reference))


def test_the_reference_scales_values_in_both_of_their_roles():
    case = with_qv(in_fp8(cases.dense(3, 2, 9), (3, cases.KV_HEADS)))
    real = {name: case[name].double() * case[f"{name}_scale"][:, None, :, None] for name in "kv"}
    expected = reference.attention(case["q"], **real, qv=case["qv"], return_lse=True)
    torch.testing.assert_close(run(case, reference), expected)


@pytest.mark.parametrize(("heads", "page_size", "splits"), [(12, 64, 2), (32, 1, 1)])
def test_decode(backend, heads, page_size, splits):
    check(latent([1, 1], [70, 0], heads, page_size), num_splits=splits)


def test_several_queries_with_every_option(backend):
    check(latent([4, 1], [100, 9], page_size=16) | every_option(12) | {"scale": 0.05})


@pytest.mark.parametrize("scale_shape", [None, (2, 1)], ids=str)
def test_an_fp8_cache(backend, scale_shape):
    case = in_fp8(latent([1, 2], [70, 9]), scale_shape)
    cache = torch.cat([case[name].view(torch.uint8) for name in ("v_cache", "k_cache")], -1).view(cases.E4M3)
    check(case | {"v_cache": cache[..., :512], "k_cache": cache[..., 512:], "causal": True})


def test_keys_and_values_that_start_together(backend):
    case = latent([1], [20])
    check(case | {"k_cache": case["v_cache"][..., :64]})


def test_dense_keys_in_fp16(backend):
    v, k = randn(2, 20, 1, 576, dtype=torch.float16).split([512, 64], -1)
    check(with_qv({"q": randn(2, 2, 3, 64, dtype=torch.float16), "k": k, "v": v, "seqused_k": ints([20, 7])}))


@portable
def test_a_cache_filled_through_its_two_views(backend):
    case = latent([2], [20])
    v, k = randn(1, 2, 1, 576).split([512, 64], -1)
    expected = case | {name: case[name].clone() for name in ("k_cache", "v_cache")}
    for library, x in ((plait, case), (reference, expected)):
        library.append_kv(k, v, x["k_cache"], x["v_cache"], x["page_table"], ints([18]))
    assert_matches(run(case), run(expected, reference))


@portable
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(192, 72, torch.bfloat16), (24, 300, torch.float32)])
def test_other_sizes_and_strides(backend, dim, value_dim, dtype):
    case = with_qv(cases.packed([9], [30], dim=dim, value_dim=value_dim, dtype=dtype))
    check(case | {"qv": relaid(case["qv"], "every other"), "causal": True})


@portable
def test_wide_values_without_qv(backend):
    check(cases.packed([3], [30], value_dim=512) | {"causal": True})


def test_a_bad_page_spoils_only_its_request(unchecked_kernels):
    case = latent([1, 1], [70, 9])
    expected = run(case)[0]
    case["page_table"][0, 1] = -1
    out = run(case)[0]
    assert out[0].isnan().all()
    assert same_bits(out[1], expected[1])


def test_values_above_512_are_left_to_torch():
    with plait.use_backend("triton"), pytest.raises(plait.BackendError, match="value size 520 is above"):
        run(cases.packed([1], [1], value_dim=520))
