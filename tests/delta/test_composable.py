"""Every op repeats its bits, compiles, declares what it writes, and works in graphs, on streams and on any device."""

import pytest
import torch

import plait
from plait import reference
from tests.composition import check_schema, waiting_forbidden
from tests.delta import cases
from tests.delta.cases import assert_unchanged, check, check_replay, cloned, named_tensors
from tests.support import assert_close, boundaries, ints

pytestmark = pytest.mark.gluon_too(rule=["gdn", "kda bounded"])


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def overwrite(case, source):
    for x, new in zip(named_tensors(case).values(), named_tensors(source).values(), strict=True):
        x.copy_(new)


def test_same_bits_on_repeat(typical, backend):
    op, case = typical
    again = cloned(case)
    assert torch.equal(op(**case), op(**again))
    assert_unchanged(case, again)


def test_compiles_as_one_graph(typical, backend):
    op, case = typical
    check(op, case, compiled(op))


def test_compiles_with_dynamic_shapes(typical):
    op, case = typical
    check(op, case, compiled(op, dynamic=True))


def test_new_lengths_and_a_given_scale_do_not_recompile():
    prefill = compiled(plait.delta_prefill, dynamic=True)
    check(plait.delta_prefill, cases.prefill_case("gdn", [70, 9, 3, 1, 1, 2]) | {"scale": 0.3}, prefill)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(plait.delta_prefill, cases.prefill_case("gdn", [5, 1, 2, 8, 4, 3, 9, 1]) | {"scale": 0.3}, prefill)


def test_compiles_in_place(backend):
    case = cases.prefill_case("gdn", [70, 9])
    want = reference.delta_prefill(**cloned(case))
    compiled(lambda: plait.delta_prefill(**case, out=case["v"]))()
    assert_close(case["v"], want)


def test_runs_in_inference_mode_and_under_autocast(typical, backend):
    op, case = typical
    plain = cloned(case)
    with torch.inference_mode(), torch.autocast(cases.DEVICE, torch.bfloat16):
        out = op(**cloned(case))
    assert torch.equal(out, op(**plain))


def test_schema_declares_what_is_written(typical, backend):
    op, case = typical
    check_schema(op, case)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1, 127], [128, 0], [3, 40]], ids=str)
@pytest.mark.parametrize("rule", ["gdn", "kda bounded", "conv"])
def test_graph_replays_with_new_lengths_and_slots(rule, lengths, kernels):
    changes = {"cu_seqlens": boundaries(lengths), "slots": ints([0, 3]), "has_state": ints([False, True], torch.bool)}
    if rule == "conv":
        check_replay(plait.causal_conv, cases.conv_case([64, 64]), changes)
    else:
        case = cases.with_outputs(cases.prefill_case(rule, [64, 64]), [0, -1])
        check_replay(plait.delta_prefill, case, changes)


@pytest.mark.gpu
def test_decode_graph_replays_with_new_slots_and_cursors(kernels):
    check_replay(plait.delta_decode, cases.decode_case("gdn softplus", 3), {"slots": ints([4, -1, 0])})
    case, changes = cases.decode_case("kda bounded", 3), {"slots": ints([1, -1, 3]), "ring.flush": ints([1, 0, 0])}
    by_request = cases.with_ring(case, 4, [3, 3, 3], per_request=True)
    check_replay(plait.delta_decode, cloned(by_request), changes | {"ring.cursor": ints([1, 0, 2])})
    by_slot = cases.with_ring(cases.fused(case), 4, [3, 3, 3])
    check_replay(plait.delta_decode, by_slot, changes | {"ring.cursor": ints([9, 1, 9, 2, 9])})


@pytest.mark.gpu
def test_never_waits_for_the_device(typical, kernels):
    op, case = typical
    op(**cloned(case))
    with waiting_forbidden():
        op(**case)


@pytest.mark.gpu
def test_side_stream(typical, kernels):
    op, case = typical
    op(**cloned(case))

    def on_side_stream(**case):
        # The inputs arrive late, so a kernel on any other stream would read zeros.
        real = cloned(case)
        cases.map_tensors(torch.Tensor.zero_, case)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            overwrite(case, real)
            out = op(**case)
        torch.cuda.synchronize()
        return out

    check(op, case, on_side_stream)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_tensors_on_a_gpu_that_is_not_current(typical, kernels):
    op, case = typical
    with torch.cuda.device(0):
        assert check(op, cases.map_tensors(lambda x: x.to("cuda:1"), case)).device.index == 1
