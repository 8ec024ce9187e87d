"""In batch-invariant mode, attention is still right, and a request's bits do not depend on its batch."""

import pytest
import torch

import plait
from tests.layouts import same_bits
from tests.softmax import cases
from tests.softmax.batches import check_any_batch, some_requests
from tests.softmax.cases import check, every_option, run
from tests.support import ints, randn


@pytest.fixture(autouse=True)
def invariant_kernels(kernels):
    with plait.batch_invariant():
        yield


# Decodes of three segments and of one page; the longest short request, and the shortest long one; a prefill.
QUERIES, KEYS = [1, 1, 16, 17, 0, 150], [1100, 9, 600, 600, 5, 200]
BATCHES = [[0], [1], [2], [3], [5], [1, 0, 1, 1, 1], [3, 4, 0, 2]]


@pytest.mark.parametrize("build", [cases.packed, cases.paged])
def test_alone_and_in_any_batch(build):
    check_any_batch(build(QUERIES, KEYS) | {"causal": True}, BATCHES)


def test_with_every_option():
    check_any_batch(cases.paged([2, 40], [1300, 100]) | every_option(left=700), [[0], [1]])


def test_with_qv_and_an_fp8_cache():
    check_any_batch(cases.in_fp8(cases.latent([1, 1], [520, 40]), (1,)) | {"causal": True}, [[0]])


def test_in_fp32():
    check_any_batch(cases.packed([1, 20], [600, 30], dtype=torch.float32), [[0], [1]])


def test_a_group_with_more_rows_than_a_decode_tile():
    check_any_batch(cases.paged([1, 2], [600, 30], heads=40, kv_heads=1), [[0], [1]])


def test_a_given_number_of_splits_is_a_limit():
    case = cases.paged([1, 1], [1100, 600])
    expected = check(case, num_splits=3)[0]
    assert same_bits(run(some_requests(case, [0]), num_splits=3)[0], expected[:1])


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (192, 128), (256, 256)])
def test_in_a_batch_that_fills_the_gpu(dim, value_dim):
    case = cases.paged([1, 4, 700], [20_000, 3000, 900], heads=16, dim=dim, value_dim=value_dim)
    check_any_batch(case | {"causal": True}, [[0], [1], [2], [0, 1] * 100, [2, 0] * 10])


def test_dense_padding_changes_nothing():
    case = cases.dense(3, 40, 700) | {"seqused_q": ints([1, 40, 20]), "seqused_k": ints([600, 700, 90]), "causal": True}
    expected = check(case)[0]
    for request, queries, keys in ((0, 1, 600), (2, 20, 90)):
        lengths = {"q": queries, "k": keys, "v": keys}
        alone = {name: case[name][request, None, :length] for name, length in lengths.items()}
        out = run(case | alone | {"seqused_q": ints([queries]), "seqused_k": ints([keys])})[0]
        assert same_bits(out[0], expected[request, :queries])


def test_rows_of_no_request_and_requests_without_keys():
    case = cases.packed([1, 3, 2], [0, 600, 4])
    check(case | {"q": torch.cat([case["q"], randn(5, cases.HEADS, cases.DIM)])})


def test_a_bad_page_in_one_segment_spoils_only_its_request(unchecked_kernels):
    case = cases.paged([1, 1], [600, 600])
    expected = run(case)[0]
    case["page_table"][0, 35] = -1
    out = run(case)[0]
    assert out[0].isnan().all()
    assert same_bits(out[1], expected[1])


@pytest.mark.parametrize("parts", [2, 5])
def test_merge(parts):
    outs, lses = randn(parts, 70, 4, 64), randn(parts, 4, 70, dtype=torch.float32)
    whole = plait.merge_attention(outs, lses)
    alone = plait.merge_attention(outs[:, 33:34].contiguous(), lses[..., 33:34].contiguous())
    assert same_bits(alone[0], whole[0][33:34])
    assert same_bits(alone[1], whole[1][:, 33:34])
