"""Verify, commit and the ring's upkeep compile, declare what they write, and work in graphs and on streams."""

import pytest
import torch

import plait
from tests.composition import Composes, assert_same, check_graph_follows, copied, effects
from tests.delta import cases, draft_cases
from tests.support import DEVICE, ints


def by_tensors(op, case, other):
    """(a function of tensors alone, those of `case`, those of `other`)"""

    def flat(case):
        return {name.replace(".", "__"): x for name, x in cases.named_tensors(case).items()}

    def step(**tensors):
        return op(**cases.map_named(lambda name, x: tensors[name.replace(".", "__")], case))

    return step, flat(case), flat(other)


class TestEachOp(Composes):
    @pytest.fixture(params=draft_cases.TYPICAL)
    def case(self, request):
        (op, case), (_, other) = (draft_cases.typical(request.param, other) for other in (False, True))
        if DEVICE == "cpu":  # the interpreter is slow, and more requests would show nothing more
            case, other = (cases.only_requests(each, [1]) for each in (case, other))
        return by_tensors(op, case, other)


@pytest.fixture(params=["dense", "packed"])
def whole_round(request, backend):
    """A verify, its commit and the cursors' advance."""

    def build(lengths, last, **options):
        case = draft_cases.typical("delta_verify", **options)[1] | {"snapshots": None, "conv_snapshots": None}
        if request.param == "packed":
            case = draft_cases.pack(case, lengths, spare=12 - sum(lengths))
        return case | {"last": ints(last)}

    def step(**case):
        return draft_cases.speculate(**case)[0]  # the entries of absent drafts need not repeat

    return by_tensors(step, build([5, 3, 4], [4, -1, 0]), build([1, 5, 0], [0, 3, -1], other=True))


@pytest.mark.gluon_too(backend=["hopper"])
def test_a_whole_round_compiles_to_one_graph(whole_round):
    step, tensors, _ = whole_round
    torch.compiler.reset()
    compiled = torch.compile(lambda **named: step(**named), fullgraph=True, backend="aot_eager")
    assert_same(effects(compiled, copied(tensors)), effects(step, tensors))


@pytest.mark.gpu
@pytest.mark.gluon_too
@pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
def test_a_captured_round_follows_new_lengths_trees_slots_and_counts(whole_round):
    check_graph_follows(*whole_round)


def test_new_batch_sizes_do_not_recompile():
    torch.compiler.reset()
    verify = torch.compile(plait.delta_verify, fullgraph=True, backend="aot_eager", dynamic=True)
    verify(**cases.fused(draft_cases.verify_case("gdn", draft_cases.TREES * 3)))
    case = cases.fused(draft_cases.verify_case("gdn", draft_cases.TREES * 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(verify(**case)[0], plait.delta_verify(**case)[0])
