from types import SimpleNamespace

import pytest
import torch

from plait import reference
from plait.compat.sglang import fused_infer_attention_varlen
from tests.compat.cases import TOLERANCE, changed, last_strided, on_meta, raises
from tests.softmax.cases import DIM, HEADS, KV_HEADS, packed
from tests.support import assert_close, boundaries, ints

ONE_SIDED = [3, 0, 2, 0, 4], [5, 6, 0, 0, 1]


def assert_matches_reference(result, case, scale=None):
    out, lse = reference.attention(**case, scale=scale, return_lse=True)
    assert_close(result[0].as_subclass(torch.Tensor), out)
    assert_close(result[1].as_subclass(torch.Tensor), lse, TOLERANCE)
    assert (result[1].dtype, result[1].is_contiguous()) == (torch.float32, True)


@pytest.mark.parametrize("lengths", [ONE_SIDED, ([0, 0], [0, 0]), ([3], [0]), ([0], [3])])
def test_sequences_may_be_empty_on_either_side(backend, lengths):
    case = packed(*lengths)
    assert_matches_reference(
        fused_infer_attention_varlen(**case, softmax_scale=0.3, return_softmax_lse=True), case, 0.3
    )


def test_a_host_copy_stands_in_for_the_values(backend):
    case = packed([3, 4], [5, 2])
    stale = {"cu_seqlens_q": ints([9, 9, 9]), "cu_seqlens_k": on_meta(case["cu_seqlens_k"])}
    out = fused_infer_attention_varlen(**case | stale, cu_seqlens_q_host=(0, 3, 7), cu_seqlens_k_host=[0, 5, 7])
    assert_close(out, reference.attention(**case))


@pytest.mark.gpu
def test_a_captured_call_follows_the_boundary_tensors():
    case = packed([3, 4], [5, 2])
    hosts = {"cu_seqlens_q_host": [0, 3, 7], "cu_seqlens_k_host": [0, 5, 7]}
    fused_infer_attention_varlen(**case, **hosts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fused_infer_attention_varlen(**case, **hosts)
    case["cu_seqlens_k"][1] = 1
    graph.replay()
    assert_close(out, reference.attention(**case))


def boundary_checks(name):
    return [
        (f"{name} is required", {name: None}),
        (f"{name} must be a 1D int32 or int64", {name: torch.Tensor.float}),
        (f"{name} must be a 1D int32 or int64", {name: lambda x: x[None]}),
        (f"{name} must be a 1D int32 or int64", {name: torch.Tensor.tolist}),
        (f"{name} and {name}_host must have the same length", {name: ints([1, 2, 7]), f"{name}_host": [0, 7]}),
        (f"{name} must start with 0", {name: ints([0])}),
        (f"{name} must start with 0", {name: ints([1, 9, 6])}),
        (f"{name} must end at the packed token count 7, got 6", {name: ints([0, 9, 6])}),
        (f"{name} must be non-decreasing", {name: ints([0, 9, 7])}),
    ]


# In the order that they are made.
CHECKS = [
    ("[T, N, D] layout", {"v": lambda v: v[None]}),
    ("same NPU", {"k": on_meta}),
    ("same dtype", {"q": torch.Tensor.half}),
    ("matching K/V token and head counts", {"v": lambda v: v[1:]}),
    ("matching Q/K head dimensions", {"q": lambda q: q[..., 1:]}),
    *boundary_checks("cu_seqlens_q"),
    *boundary_checks("cu_seqlens_k"),
    ("same batch", {"cu_seqlens_k": boundaries([7])}),
]


@pytest.mark.parametrize("index", range(len(CHECKS)))
def test_each_check_precedes_the_later_ones(index):
    phrase, own = CHECKS[index]
    later = {
        name: new for _, changes in reversed(CHECKS[index:]) for name, new in changes.items() if "host" not in name
    }
    message = raises(ValueError, phrase, fused_infer_attention_varlen, changed(packed([3, 4], [5, 2]), later | own))
    assert message.startswith(phrase) or not phrase.startswith("cu_seqlens")


class OnNpu(torch.Tensor):
    """An ordinary tensor that says it is on an NPU."""

    device = SimpleNamespace(type="npu")


def on_npu(case):
    return case | {name: case[name].as_subclass(OnNpu) for name in "qkv"}


@pytest.fixture
def npu():
    """Registers a stand-in for the vendor's op, which records its arguments and answers with the reference."""
    vendor = SimpleNamespace(calls=[], lse_layout=lambda lse: lse.T[..., None])

    def attend(q, k, v, **options):
        q, k, v = (x.as_subclass(torch.Tensor) for x in (q, k, v))
        vendor.calls.append({"contiguous": all(x.is_contiguous() for x in (q, k, v))} | options)
        ends = {"cu_seqlens_q": options["actual_seq_lengths"], "cu_seqlens_k": options["actual_seq_lengths_kv"]}
        bounds = {name: ints([0, *values]) for name, values in ends.items()}
        out, lse = reference.attention(q, k, v, **bounds, scale=options["scale"], return_lse=True)
        return out.to(q.dtype), vendor.lse_layout(lse.float()) if options["softmax_lse_flag"] else lse.new_empty(0)

    library = torch.library.Library("npu", "FRAGMENT")
    library.define(
        "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, int num_heads, "
        "int num_key_value_heads, float scale, str input_layout, int[] actual_seq_lengths, "
        "int[] actual_seq_lengths_kv, bool softmax_lse_flag) -> (Tensor, Tensor)"
    )
    library.impl("npu_fused_infer_attention_score", attend, "CompositeExplicitAutograd")
    yield vendor
    library._destroy()


def test_the_npu_op_gets_the_ends_of_the_sequences_that_are_not_empty(npu):
    case = changed(packed([3, 0, 4], [5, 0, 2]), {"k": last_strided})
    out = fused_infer_attention_varlen(**on_npu(case))
    assert npu.calls == [
        {
            "contiguous": True,
            "num_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "scale": DIM**-0.5,
            "input_layout": "TND",
            "actual_seq_lengths": [3, 7],
            "actual_seq_lengths_kv": [5, 7],
            "softmax_lse_flag": False,
        }
    ]
    assert_close(out.as_subclass(torch.Tensor), reference.attention(**case))


@pytest.mark.parametrize(
    ("lengths", "ends"),
    [(([3, 4], [5, 2]), [([3, 7], [5, 7])]), (ONE_SIDED, [([3, 7], [5, 6])]), (([0], [0]), []), (([3], [0]), [])],
)
def test_the_npu_route_with_lse_and_empty_sides(npu, lengths, ends):
    case = packed(*lengths, value_dim=32)
    result = fused_infer_attention_varlen(**on_npu(case), softmax_scale=0.3, return_softmax_lse=True)
    assert [(call["actual_seq_lengths"], call["actual_seq_lengths_kv"]) for call in npu.calls] == ends
    assert_matches_reference(result, case, 0.3)


def test_an_unexpected_npu_lse_is_an_error(npu):
    npu.lse_layout = lambda lse: lse[..., None]
    with pytest.raises(RuntimeError, match=r"LSE of shape \[4, 7, 1\], expected \[7, 4, 1\]"):
        fused_infer_attention_varlen(**on_npu(packed([7], [2])), return_softmax_lse=True)
