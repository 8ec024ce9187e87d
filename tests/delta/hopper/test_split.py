"""Long requests on few heads, which the Hopper kernel cuts into pieces.

Unless a test says otherwise, pieces have 512 tokens, and a request is cut if it has more than 768. Where states within
a request are asked for, it takes more than three pieces, so those tests shorten the pieces to 256.
"""

from unittest import mock

import pytest
import torch

import plait
from tests.delta import cases
from tests.delta.cases import NAN, Heads, check_poisoned, check_replay, with_outputs
from tests.delta.long_cases import check_long, in_fp32, long_case
from tests.support import HOPPER, assert_close, boundaries, ints, randn

pytestmark = [
    pytest.mark.gluon_too,
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("kernels", HOPPER, indirect=True),
]

# Each rule, dtype and set of optional tensors costs two compilations, so the tests share a few.
RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded"])


@pytest.fixture(autouse=True)
def splitting_allowed(monkeypatch):
    monkeypatch.setattr("plait.delta.hopper.split.shortest_span", lambda group: 512)
    with plait.batch_invariant(False):
        yield


@pytest.fixture
def short_pieces(splitting_allowed, monkeypatch):
    monkeypatch.setattr("plait.delta.hopper.split.shortest_span", lambda group: 256)


def ragged_case(rule, **options):
    """Cut requests that resume, start afresh and are padding, among short and empty ones, and rows of no request."""
    lengths, slots = [3, 1300, 0, 1100, 768, 1537, 70, 0], [7, 0, 1, -1, 4, 2, -1, 9]
    case = long_case(rule, lengths, slots=slots, has_state=[True] * 5 + [False] * 3, spare=40, **options)
    case["state"][[2, 3, 5, 6, 8]] = NAN
    for name in ("q", "k", "v", "g", "beta"):
        case[name][-40:] = case[name][1303:2403] = NAN
    return case


# The longest that stays whole; a last piece of one token; only full pieces; a last chunk that is partly full.
@pytest.mark.parametrize("length", [768, 1025, 1536, 2100])
@RULES
def test_one_request(rule, length):
    check_long(long_case(rule, [length]))


@pytest.mark.parametrize("rule", ["gdn softplus", "kda", "kda softplus"])
def test_other_rules(rule):
    check_long(long_case(rule, [1600]))


@pytest.mark.parametrize(
    ("rule", "key_heads", "value_heads", "length"),
    [("gdn", 1, 1, 20_000), ("gdn", 2, 8, 9000), ("kda bounded", 12, 12, 6000), ("gdn", 11, 33, 2500)],
)
def test_many_pieces_and_longer_ones(rule, key_heads, value_heads, length):
    check_long(long_case(rule, [length, 5], heads=Heads(key_heads, value_heads, 128, 128)))


# With this many heads, a first piece and requests that stand out get two blocks, and the other runs one.
@pytest.mark.parametrize(
    "lengths", [[4000], [3000, 1100], [2600, 2600], [1900, 1900, 0], [40, 5000], [700, 9, 200, 33, 1]], ids=str
)
def test_half_blocks_beside_whole_ones(lengths):
    case = long_case("gdn", lengths, heads=Heads(11, 22, 128, 128))
    case["g"][:, ::2] = 0
    check_long(case)


def test_half_blocks_beside_whole_ones_give_the_bits_of_either():
    lengths, heads = [700, 9, 200, 33, 1], Heads(11, 22, 128, 128)
    case = with_outputs(long_case("gdn", lengths, heads=heads), [3, 0, 2, 0, 0])
    whole = cases.cloned(case)
    with plait.batch_invariant():
        out = plait.delta_prefill(**case)
        with mock.patch("plait.delta.hopper.prefill.paired_entries", return_value=range(0)):
            assert torch.equal(out, plait.delta_prefill(**whole))
    cases.assert_unchanged(case, whole)


def test_graph_replays_with_lengths_that_change_the_kinds_of_block():
    case = long_case("gdn", [3000, 1100], heads=Heads(11, 22, 128, 128))
    check_replay(plait.delta_prefill, case, {"cu_seqlens": boundaries([1400, 2700])}, in_fp32)


@RULES
def test_ragged_batch(rule):
    check_long(ragged_case(rule))


def test_dense_batch():
    case = long_case("gdn", [1100, 1100])
    dense = {name: case[name].unflatten(0, (2, 1100)) for name in ("q", "k", "v", "g", "beta")}
    check_long(dense | {"state": case["state"]})


def test_computed_padding_runs_from_zero(short_pieces):
    check_long(with_outputs(long_case("gdn", [1100, 1200], slots=[-1, 0]), [9, 9]) | {"compute_padding": True})


def test_pool_that_is_only_read_may_be_shared():
    check_long(long_case("gdn", [1100, 1200], slots=[1, 1]) | {"update_state": False})


@RULES
def test_out_may_be_v(rule):
    case = ragged_case(rule)
    expected = cases.cloned(case)
    want = in_fp32(**expected)
    assert plait.delta_prefill(**case, out=case["v"]) is case["v"]
    assert_close(case["v"], want)
    for slot in (0, 2):
        assert_close(case["state"][slot], expected["state"][slot], 1e-2)


@RULES
def test_out_may_be_v_when_pieces_are_run_again(rule, short_pieces):
    case = with_outputs(long_case(rule, [1100, 70]), [9, 1])
    want = in_fp32(**cases.cloned(case))
    assert_close(plait.delta_prefill(**case, out=case["v"]), want)


# The start, the inside and the border of every piece, and the very end.
@pytest.mark.parametrize("chunks", [(0, 3), (7, 8), (8, 9), (15, 16), (16, 17), (23, 24), (24, -1)], ids=str)
@RULES
def test_chunk_states_and_snapshots(rule, chunks, short_pieces):
    case = long_case(rule, [1536, 70, 0, 1100, 1590], slots=[0, 1, 2, -1, 3], has_state=[True] * 4 + [False])
    check_long(with_outputs(case, [chunks[0], 1, 0, 9, chunks[1]]))


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("beta", [0.002, 0.05])
@pytest.mark.parametrize("rule", cases.FINAL)
def test_without_decay_the_first_piece_still_matters(rule, beta, has_state):
    case = long_case(rule, [3000], has_state=[has_state])
    case["g"].zero_()
    case["beta"].fill_(beta)
    case["v"][400:] = 0  # all that later tokens read was written in the first piece, or before it
    check_long(case)


@pytest.mark.parametrize("rule", cases.FINAL)
def test_a_large_state_shows_through_a_piece_until_it_has_faded(rule):
    case = long_case(rule, [2100])
    case["g"].fill_(-0.03)  # 2^-11 in 256 tokens, and 2^-22 in 512
    case["v"][500:512] *= 1e6
    check_long(case)


@pytest.mark.parametrize("rule", cases.FINAL)
def test_strong_decay_within_a_piece_ends_its_correction(rule):
    case = long_case(rule, [2100])
    case["g"][[700, 701, 1300, 1301, 1540, 1541]] = -20
    check_long(case)


@pytest.mark.parametrize("rule", ["gdn", "kda bounded", "kda softplus"])
def test_more_runs_than_processors(rule):
    # Most runs then have one block instead of two, which for KDA is another kernel.
    case = long_case(rule, [1600, *range(1, 80)])
    if rule == "kda softplus":
        case["g"][100:140, :, ::8] = 25
    check_long(case)


@pytest.mark.parametrize("g", [-20, -float("inf")])
@pytest.mark.parametrize("rule", cases.FINAL)
def test_strong_decay_on_both_sides_of_a_border(rule, g):
    case = long_case(rule, [2100])
    case["g"][[511, 1024, 1540], 0] = g
    check_long(case)


@pytest.mark.parametrize(("beta", "noise"), [(1.0, 0), (0.99, 0), (0.9, 0.33)])
@pytest.mark.parametrize("rule", cases.FINAL)
def test_repeated_keys(rule, beta, noise):
    case = long_case(rule, [2100])
    case["k"] = case["k"][:1] + noise * case["k"]
    case["g"].fill_(-1e-5)
    case["beta"].fill_(beta)
    check_long(case)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_values_beyond_the_range_of_fp16(size):
    case = long_case("gdn", [1600])
    check_long(case | {"v": size * case["v"], "state": size * case["state"]})


@RULES
def test_nan_stays_in_its_own_request(rule):
    case = long_case(rule, [1100, 1100, 1100], slots=[0, 1, 2])
    expected = cases.cloned(case)
    want = in_fp32(**expected)
    for name in ("q", "k", "v", "g", "beta"):
        case[name][1100:2200] = NAN
    out = plait.delta_prefill(**case)
    for rows, slot in ((slice(0, 1100), 0), (slice(2200, 3300), 2)):
        assert_close(out[rows], want[rows])
        assert_close(case["state"][slot], expected["state"][slot], 1e-2)


@pytest.mark.parametrize("fault", ["slot", "boundary", "snapshot", "chunk states"])
@RULES
def test_bad_index(rule, fault, unchecked_kernels, short_pieces):
    case = long_case(rule, [1100, 1200])
    if fault == "slot":
        case["slots"] = ints([0, 4])
    elif fault == "boundary":
        case["cu_seqlens"] = ints([0, 1100, 2**31 - 1])
    elif fault == "snapshot":
        case = with_outputs(case, [9, 19])
    else:
        case = with_outputs(case, [9, 9], rows=36)  # one too few

    def oracle(chunk_states=None, **case):
        if chunk_states is None:
            return in_fp32(**case)
        roomy = torch.cat([chunk_states, chunk_states])  # the torch backend refuses too few rows, even for padding
        out = in_fp32(**case, chunk_states=roomy)
        chunk_states.copy_(roomy[: len(chunk_states)])
        return out

    check_poisoned(plait.delta_prefill, case, 1, slice(1100, 2300), oracle)


@pytest.mark.parametrize("rule", cases.FINAL)
def test_fp16(rule):
    check_long(ragged_case(rule, dtype=torch.float16))


@pytest.mark.parametrize(
    ("rule", "dtype"), [("gdn", torch.bfloat16), ("kda bounded", torch.float32)], ids=["bf16", "fp32"]
)
def test_pool_with_an_odd_slot_stride(rule, dtype):
    size = 2 * 128 * 128
    storage = randn(5, size + 3, dtype=dtype)
    gaps = storage[:, size:].clone()
    check_long(long_case(rule, [1100, 70, 1200]) | {"state": storage[:, :size].view(5, 2, 128, 128)})
    assert torch.equal(storage[:, size:], gaps)


@RULES
def test_q_k_and_v_as_views_of_one_projection(rule):
    case = long_case(rule, [1100, 70], heads=Heads(2, 6, 128, 128))
    q, k, v = torch.cat([case["q"], case["k"], case["v"]], dim=1).split([2, 2, 6], dim=1)
    check_long(case | {"q": q, "k": k, "v": v})


@pytest.mark.parametrize(
    ("captured", "replayed"),
    [([768, 768, 768], [50, 2184, 70]), ([2204, 50, 50], [768, 0, 700]), ([2204, 50, 50], [1100, 1, 1203])],
    ids=["whole to cut", "cut to whole", "one cut to two"],
)
@RULES
def test_graph_replays_with_lengths_that_change_the_split(rule, captured, replayed, short_pieces):
    changes = {
        "cu_seqlens": boundaries(replayed),
        "slots": ints([0, 4, 2]),
        "has_state": ints([False, True, True], torch.bool),
        "snapshot.chunk": ints([length // 128 for length in replayed]),
    }
    check_replay(plait.delta_prefill, with_outputs(long_case(rule, captured), [0, 0, 0]), changes, in_fp32)
    del changes["snapshot.chunk"]
    check_replay(plait.delta_prefill, long_case(rule, captured), changes, in_fp32)
