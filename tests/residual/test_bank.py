"""ResidualBank against a reference call for each read."""

import math
import re

import pytest
import torch

import plait
from plait import reference
from plait.core.checks import FLOATS
from plait.core.op import record_choices
from tests.composition import assert_same, check_graph_follows, copied, effects, waiting_forbidden
from tests.layouts import relaid, same_bits
from tests.residual.cases import HIDDEN
from tests.support import DEVICE, assert_close, randn

READS, WRITES, NVB = 14, (0, 7), 5


def inputs(tokens=2, reads=READS, nvb=NVB, rows=NVB + 3, hidden=HIDDEN, dtype=torch.bfloat16):
    """The bank's other rows are NaN. Rows differ in size, and scores are a few units apart."""
    bank = randn(tokens, rows, hidden, dtype=dtype) * (randn(tokens, rows, 1, dtype=dtype).abs() + 0.2)
    bank[:, nvb:] = math.nan
    prefixes, addends = randn(2, reads, tokens, hidden, dtype=dtype)
    return {
        "bank": bank,
        "score_weights": randn(reads, hidden, dtype=dtype) * 2 * hidden**-0.5,
        "norm_weights": randn(reads, hidden, dtype=dtype),
        "prefixes": prefixes,
        "addends": addends,
    }


def forward(bank, score_weights, norm_weights, prefixes, addends, writes=WRITES, nvb=NVB, **options):
    """Every read's output. The sums replace the prefixes."""
    reader = plait.ResidualBank(bank, score_weights, writes=writes, nvb=nvb, **options)
    outs = []
    for number in range(score_weights.shape[0]):
        prefix = prefixes[number]
        outs.append(reader.read(prefix, norm_weights[number], addend=addends[number], prefix_out=prefix))
    return torch.stack(outs)


def one_at_a_time(library, bank, score_weights, norm_weights, prefixes, addends, writes=WRITES, nvb=NVB, eps=1e-6):
    outs = []
    for number, (prefix, addend) in enumerate(zip(prefixes, addends, strict=True)):
        weights, write = (score_weights[number], norm_weights[number]), number in writes
        options = {"nvb": nvb, "eps": eps, "addend": addend, "prefix_out": prefix, "write_prefix": write}
        outs.append(library.attn_residual(prefix, bank, *weights, **options))
        nvb += write
    return torch.stack(outs)


def check(case, lookahead=12, tolerance=None, **schedule):
    """Returns the number of shared passes."""
    copies = copied(case)
    expected = one_at_a_time(reference, **copies, **schedule)
    with record_choices() as choices:
        actual = forward(**case, **schedule, lookahead=lookahead)
    for read, wanted in zip(actual, expected, strict=True):
        assert_close(read, wanted, tolerance)
    assert all(same_bits(case[name], copies[name]) for name in case)
    return sum(choice.op == "residual_premix" for choice in choices)


@pytest.mark.parametrize(("lookahead", "passes"), [(1, 0), (4, 4), (12, 2)])
def test_reads_share_passes(backend, lookahead, passes):
    assert check(inputs(), lookahead) == passes


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float32),
    ],
)
def test_dtypes(backend, rows, weights):
    case = inputs(reads=6, dtype=rows)
    # Sharp enough that weights rounded to 16 bits would show.
    case["score_weights"] = randn(6, HIDDEN, dtype=weights) * 8 * HIDDEN**-0.5
    assert check(case, writes=(), tolerance=4e-3 if rows == torch.bfloat16 else None) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("weights", FLOATS, ids=str)
@pytest.mark.parametrize("rows", FLOATS, ids=str)
def test_dtypes_on_many_long_rows(kernels, rows, weights):
    """A race in the scores' pipeline needs a long loop and a busy GPU to show."""
    case = inputs(600, reads=6, hidden=7168, dtype=rows)
    case["score_weights"] = randn(6, 7168, dtype=weights) * 8 * 7168**-0.5
    assert check(case, writes=(), tolerance={torch.bfloat16: 4e-3, torch.float16: 1e-3}.get(rows)) == 1


def test_from_an_empty_bank(backend):
    """Too few rows gain nothing, and those that were written by then are scored late."""
    assert check(inputs(1, 16, nvb=0, rows=4), writes=(0, 1, 2, 3), nvb=0, eps=0.5) == 1


@pytest.mark.parametrize(("nvb", "passes"), [(9, 1), (33, 0)])
def test_many_rows(backend, nvb, passes):
    assert check(inputs(1, 4, nvb, nvb), writes=(), nvb=nvb) == passes


def test_scores_beyond_the_range_of_exp(backend):
    case = inputs(reads=6)
    assert check(case | {"score_weights": case["score_weights"] * 200}, writes=()) == 1


def test_any_strides(backend):
    case = inputs(reads=6, hidden=1100)
    case |= {
        "bank": relaid(case["bank"], "outer axes swapped"),
        "score_weights": relaid(case["score_weights"], "every other"),
    }
    assert check(case, writes=(5,)) == 1


def test_no_tokens(backend):
    assert forward(**inputs(0)).shape == (READS, 0, HIDDEN)


def test_without_a_norm_into_a_given_out(backend):
    case = inputs(reads=6)
    reader, out = plait.ResidualBank(case["bank"], case["score_weights"], nvb=NVB, writes=[0]), randn(2, HIDDEN)
    prefix = case["prefixes"][0]
    for number, nvb in enumerate((NVB, NVB + 1)):
        assert reader.nvb == nvb
        assert reader.read(prefix, out=out) is out
        assert_close(out, reference.attn_residual(prefix, case["bank"], case["score_weights"][number], nvb=nvb))


def test_bits_do_not_depend_on_the_batch(kernels):
    case = inputs(300 if DEVICE == "cuda" else 3, reads=6)
    alone = copied(case | {"bank": case["bank"][-1:]} | {name: case[name][:, -1:] for name in ("prefixes", "addends")})
    with plait.batch_invariant():
        assert same_bits(forward(**alone, writes=()), forward(**case, writes=())[:, -1:])


@pytest.mark.gpu
def test_all_of_kimi_k3(kernels):
    """The one more rounding leaves the error far within the tolerance."""
    case = inputs(150, 187, nvb=0, rows=8, hidden=7168)
    assert check(case, writes=range(0, 186, 24), nvb=0, eps=1e-5, tolerance=2.5e-3) == 12


@pytest.mark.gpu
def test_scratch_beyond_32_bit_offsets(kernels):
    tokens, hidden, sample = 40000, 7168, [0, 20000, 39999]
    bank = torch.randn(tokens, 8, hidden, dtype=torch.bfloat16, device=DEVICE)
    prefix, weights = torch.randn_like(bank[:, 0]), randn(12, hidden) * 0.02
    reader = plait.ResidualBank(bank, weights, nvb=8)
    for weight in weights:
        assert_close(reader.read(prefix)[sample], reference.attn_residual(prefix[sample], bank[sample], weight, nvb=8))


@pytest.mark.gpu
def test_in_a_graph_and_without_waiting(kernels):
    warm = inputs()
    for _ in range(3):  # the later passes take shortcuts
        assert check(copied(warm)) == 2
    with waiting_forbidden():
        forward(**warm)
    check_graph_follows(forward, inputs(), inputs())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    case = inputs(reads=5, nvb=6)

    def step(**tensors):
        return forward(**tensors, writes=(0,), nvb=6)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same(effects(compiled, copied(case)), effects(step, case))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bank": randn(2, HIDDEN)}, f"bank has shape [2, {HIDDEN}], but must be [tokens, rows, hidden]"),
        ({"score_weights": [randn(HIDDEN)]}, "score_weights must be a tensor, got list"),
        ({"score_weights": randn(HIDDEN)}, "must be [reads, hidden]: stack every read's score weight"),
        ({"nvb": 9}, "nvb is 9, but must be from 0 to the bank's 8 rows"),
        ({"writes": 3}, "writes must be a sequence of ints, got int"),
        ({"writes": (3, 3)}, "writes is [3, 3], but must be rising ints below the 14 reads"),
        ({"writes": (-1,)}, "writes is [-1]"),
        ({"writes": (14,)}, "writes is [14]"),
        ({"writes": (False, True)}, "writes is [False, True]"),
        ({"writes": range(4)}, "writes adds 4 rows to 5, but the bank has only 8"),
        ({"lookahead": 0}, "lookahead is 0, but must be an int, 1 or more"),
        ({"eps": -1}, "eps is -1"),
    ],
)
def test_errors(change, message):
    case = inputs()
    with pytest.raises(plait.InputError, match=f"^ResidualBank: .*{re.escape(message)}"):
        plait.ResidualBank(**{"bank": case["bank"], "score_weights": case["score_weights"], "nvb": NVB} | change)


def test_a_refused_read_does_not_count():
    case = inputs(reads=6)
    bank, weights, prefix = case["bank"], case["score_weights"], case["prefixes"][0]
    reader = plait.ResidualBank(bank, weights, nvb=NVB, writes=[5])
    for weight in weights:
        before = bank.clone()
        with pytest.raises(plait.InputError, match=r"^ResidualBank.read: .*with tokens = 1 as in prefix"):
            reader.read(prefix[:1])
        assert same_bits(bank, before)
        assert_close(reader.read(prefix), reference.attn_residual(prefix, bank, weight, nvb=NVB))
    with pytest.raises(plait.InputError, match="all 6 reads of score_weights are done: make a new ResidualBank"):
        reader.read(prefix)
