"""The private rotary op, which the FlashAttention drop-ins run before they append."""

import pytest
import torch

import plait
from plait.reference import rotary as reference
from plait.softmax.rotary import Rotary, rotate
from tests.composition import Composes
from tests.layouts import relaid, same_bits
from tests.softmax.cases import DIM, dense, packed
from tests.softmax.rotary_cases import POSITIONS, tables
from tests.support import assert_close, boundaries, ints, randn


def without_v(case):
    return {name: x for name, x in case.items() if name != "v"}


def check(case, rotary):
    before = {name: case[name].clone() for name in "qk"}
    results = rotate(**case, rotary=rotary)
    for name, result, advances in zip("qk", results, (rotary.queries_advance, True), strict=True):
        options = {
            "interleaved": rotary.interleaved,
            "advances": advances,
            "cu_seqlens": case.get(f"cu_seqlens_{name}"),
        }
        assert_close(result, reference.rotate(case[name], *rotary[:3], **options))
        assert torch.equal(result[..., 2 * rotary.cos.shape[1] :], case[name][..., 2 * rotary.cos.shape[1] :])
        assert same_bits(case[name], before[name])


@pytest.mark.parametrize(("interleaved", "expected"), [(True, [-2, 1, 3, 4, 5]), (False, [-3, 2, 1, 4, 5])])
def test_the_reference_turns_the_first_pair_a_quarter(interleaved, expected):
    x, cos, sin = torch.arange(1.0, 6).view(1, 1, 1, 5), torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0]])
    assert reference.rotate(x, cos, sin, torch.tensor([0]), interleaved=interleaved).flatten().tolist() == expected


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("queries_advance", [False, True])
def test_dense_up_to_the_last_position(backend, interleaved, queries_advance):
    check(without_v(dense(2, 5, 9)), Rotary(*tables(), ints([0, POSITIONS - 9]), interleaved, queries_advance))


def test_packed_with_empty_requests_and_rows_of_none(backend):
    case = without_v(packed([6, 0, 1, 3], [9, 0, 0, 2]))
    case |= {"cu_seqlens_q": boundaries([6, 0, 1]), "cu_seqlens_k": boundaries([9, 0, 0])}
    check(case, Rotary(*tables(), ints([3, -1, POSITIONS - 1]), True, True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_odd_sizes_and_strides_in_fp32(backend, interleaved):
    """70 pairs take two blocks. Dense keys go with packed queries."""
    q = relaid(randn(7, 3, 151, dtype=torch.float32), "unaligned rows")
    k = relaid(randn(2, 2, 1, 151, dtype=torch.float32), "every other")
    cos, sin = tables(70, torch.float32)
    rotary = Rotary(relaid(cos, "outer axes swapped"), sin, ints([8, 0], torch.int64), interleaved, True)
    check({"q": q, "k": k, "cu_seqlens_q": boundaries([6, 1])}, rotary)


@pytest.mark.parametrize(("batch", "q_tokens", "k_tokens"), [(0, 1, 1), (2, 0, 1), (2, 1, 0)])
def test_nothing_to_rotate(backend, batch, q_tokens, k_tokens):
    check(without_v(dense(batch, q_tokens, k_tokens)), Rotary(*tables(), ints([1] * batch), True, True))


@pytest.mark.parametrize("start", [-1, POSITIONS - 1, 2**31 - 1])
def test_a_request_that_leaves_the_tables_gets_nan(unchecked_kernels, start):
    case, (cos, sin) = without_v(dense(2, 2, 2)), tables()
    for x, result in zip(
        case.values(), rotate(**case, rotary=Rotary(cos, sin, ints([start, 4]), True, True)), strict=True
    ):
        assert result[0, ..., :32].isnan().all()
        assert_close(result[1:], reference.rotate(x[1:], cos, sin, ints([4]), interleaved=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": ints([0, POSITIONS - 1])}, "request 1 is at positions 39 to 40, but cos and sin have 40 rows"),
        ({"starts": ints([-1, 0])}, "request 0 is at positions -1 to 0"),
        ({"starts": ints([0])}, "starts has shape"),
        ({"sin": randn(POSITIONS, 8)}, "sin has shape"),
        ({"cos": randn(POSITIONS, DIM), "sin": randn(POSITIONS, DIM)}, "a head of size 64 has fewer pairs"),
    ],
)
def test_checks(change, message, monkeypatch):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    with pytest.raises(plait.InputError, match=message):
        rotate(**without_v(dense(2, 2, 2)), rotary=Rotary(*tables(), ints([0, 0]), True, True)._replace(**change))


class TestRotary(Composes):
    @pytest.fixture
    def case(self):
        def step(cos, sin, starts, **tensors):
            return rotate(**tensors, rotary=Rotary(cos, sin, starts, True, True))

        def tensors(lengths, starts):
            return without_v(packed(lengths, lengths)) | dict(zip(("cos", "sin"), tables(), strict=True)) | starts

        return step, tensors([2, 2], {"starts": ints([0, 9])}), tensors([1, 3], {"starts": ints([30, 2])})
