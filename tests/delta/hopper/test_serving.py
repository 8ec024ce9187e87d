"""The Hopper kernel on batches that fill the GPU: its results, their bits on repeat, and its scratch."""

import pytest
import torch

import plait
from tests.delta import cases
from tests.delta.cases import Heads, with_outputs
from tests.delta.long_cases import check_long, long_case

pytestmark = [
    pytest.mark.gluon_too,
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("kernels", ["hopper"], indirect=True),
]

RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
MANY_SHORT = [1 + 37 * request % 64 for request in range(256)]


@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (3, 3), (2, 6), (16, 32), (1, 133)])
@RULES
def test_head_counts(rule, key_heads, value_heads):
    check_long(long_case(rule, [97, 0, 33, 1], heads=Heads(key_heads, value_heads, 128, 128)))


@pytest.mark.parametrize("lengths", [MANY_SHORT, [1] * 40 + [2100] + [1] * 23], ids=["many short", "one long"])
@RULES
def test_more_work_than_processors(rule, lengths):
    check_long(long_case(rule, lengths, heads=Heads(1, 3, 128, 128)))


@pytest.mark.parametrize("longest", [700, 2100], ids=["whole", "cut"])
@RULES
def test_200_repeats_give_the_same_bits(rule, longest):
    lengths = [130, 0, longest, 1, 64, 33, *MANY_SHORT[:20]]
    case = long_case(rule, lengths, slots=[-1, *range(25)], spare=3, heads=Heads(2, 8, 128, 128))
    case = with_outputs(case, [length // 100 for length in lengths])
    initial = case["state"].clone()

    def run():
        case["state"].copy_(initial)
        results = plait.delta_prefill(**case), case["state"], case["chunk_states"], case["snapshot"].states
        return torch.cat([x.flatten().view(torch.int32) for x in results])

    first = run()
    # Nothing waits for the device in between, so each call starts while the one before it ends.
    differs = torch.stack([(run() != first).any() for _ in range(200)])
    assert differs.nonzero().flatten().tolist() == []


def test_200_repeats_of_one_long_request_give_the_same_bits():
    case = long_case("gdn", [20_000], heads=Heads(2, 8, 128, 128)) | {"update_state": False}
    first = plait.delta_prefill(**case)
    differs = torch.stack([(plait.delta_prefill(**case) != first).any() for _ in range(200)])
    assert differs.nonzero().flatten().tolist() == []


@pytest.mark.parametrize(
    ("rule", "key_heads", "value_heads", "lengths"),
    [
        ("gdn", 16, 32, [2048]),
        ("gdn", 2, 8, [8192]),
        ("kda bounded", 12, 12, [4096]),
        ("kda bounded", 2, 2, [1100] * 4),
        ("gdn", 2, 4, MANY_SHORT),
    ],
    ids=["many heads", "few heads", "kda", "barely cut", "many short"],
)
def test_scratch_is_at_most_the_size_of_q_k_and_v(rule, key_heads, value_heads, lengths):
    case = cases.prefill_case(rule, lengths, heads=Heads(key_heads, value_heads, 128, 128))
    # As views of one projection, so that a hidden copy would count.
    projection = torch.cat([case["q"], case["k"], case["v"]], dim=1)
    q, k, v = projection.split([key_heads, key_heads, value_heads], dim=1)
    case |= {"q": q, "k": k, "v": v, "out": case["v"]}
    plait.delta_prefill(**cases.cloned(case))  # a first call may check the kernel against the portable one
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    plait.delta_prefill(**case)
    assert torch.cuda.max_memory_allocated() - before <= projection.nbytes
