"""The softmax ops under torch.compile, CUDA graphs, streams and devices."""

import pytest
import torch

import plait
from tests.composition import Composes, assert_same, check_graph_follows, copied, effects, on_gpu_kernels
from tests.softmax.cases import DIM, HEADS, KV_HEADS, appended, decode, every_option, in_fp8, packed
from tests.support import ON_HOPPER, ints, randn


def attention_case():
    options = every_option()
    cases = (packed(lengths, lengths) | {"sinks": randn(HEADS)} for lengths in ([64, 64], [1, 127]))
    return lambda **tensors: plait.attention(**(options | tensors), return_lse=True), *cases


def decode_case():
    first, second = decode([200, 30]), decode([200, 30])
    second |= {"page_table": second["page_table"].flip(0), "cache_seqlens": ints([1, 170])}
    options = every_option()
    return lambda **tensors: plait.paged_attention(**tensors, **options, num_splits=2, return_lse=True), first, second


def append_case():
    first, second = appended([3, 3], [14, 20]), appended([3, 3], [14, 20])
    return plait.append_kv, first, second | {"cu_seqlens": ints([0, 5, 6]), "cache_seqlens": ints([0, 16])}


def merge_case():
    cases = ({"outs": randn(2, 5, HEADS, DIM), "lses": randn(2, HEADS, 5, dtype=torch.float32)} for _ in range(2))
    return lambda outs, lses: plait.merge_attention(outs.unbind(), lses.unbind()), *cases


class TestSoftmax(Composes):
    @pytest.fixture(params=[attention_case, decode_case, append_case, merge_case])
    def case(self, request):
        return request.param()


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
class TestOnHopper(Composes):
    @pytest.fixture
    def backend(self):
        """Whatever backend a test names."""
        with plait.use_backend("hopper"):
            yield

    @pytest.fixture(params=[attention_case, decode_case])
    def case(self, request):
        return request.param()


def fp8_step(q, qv, k, v, cu_seqlens, cache_seqlens, **cache):
    """Not a case of `Composes`, since PyTorch's check of schemas cannot compare FP8 tensors."""
    plait.append_kv(k, v, **cache, cache_seqlens=cache_seqlens, cu_seqlens=cu_seqlens)
    return plait.paged_attention(q, **cache, cache_seqlens=cache_seqlens + 1, qv=qv)


def fp8_tensors():
    q, qv = randn(2, 2, 1, HEADS, DIM)
    return in_fp8(appended([1, 1], [20, 3]), (2, KV_HEADS)) | {"q": q, "qv": qv, "v_scale": torch.rand(()).to(q.device)}


@on_gpu_kernels
def test_fp8_and_qv_compile_to_one_graph(backend):
    tensors = fp8_tensors()
    compiled = torch.compile(fp8_step, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same(effects(compiled, copied(tensors)), effects(fp8_step, tensors))


@pytest.mark.gpu
@on_gpu_kernels
def test_a_graph_replays_with_new_scales(backend):
    check_graph_follows(fp8_step, fp8_tensors(), fp8_tensors() | {"cache_seqlens": ints([7, 2])})
