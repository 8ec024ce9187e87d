"""Offsets beyond 32 bits, grids beyond 65,535 and very long sequences. Only sampled requests are checked.

Each test also runs at a small size on the torch backend, so that its own logic is tested without a GPU.
"""

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases, draft_cases
from tests.delta.cases import Heads, check
from tests.support import DEVICE, assert_close, boundaries, ints

PER_TOKEN = ("q", "k", "v", "g", "beta", "x")
ROWS = 262_144  # this many rows of 8,192 elements end at 2**31
ROW_BYTES = 2**20  # room for one row of every tensor of a small case


def noise(*shape, dtype=torch.bfloat16):
    """Made on the device, where a large tensor takes no time."""
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def alone(case, request):
    """Copies one request out of a batch. Returns its arguments, its rows and its slot."""
    rows = slice(
        *case["cu_seqlens"][request : request + 2].tolist() if "cu_seqlens" in case else (request, request + 1)
    )
    slot = int(case["slots"][request])
    single = {name: case[name][rows].clone() for name in PER_TOKEN if name in case}
    single |= {"state": case["state"][slot : slot + 1].clone(), "slots": None}
    if "cu_seqlens" in case:
        single["cu_seqlens"] = boundaries([rows.stop - rows.start])
    return case | single, rows, slot


def check_sampled(op, case, requests, **outputs):
    samples = [alone(case, request) for request in requests]
    out = op(**case, **outputs)
    for single, rows, slot in samples:
        assert_close(out[rows], getattr(reference, op.__name__)(**single))
        assert_close(case["state"][slot], single["state"][0], 1e-2)


def ragged(lengths):
    return {"cu_seqlens": boundaries(lengths), "slots": ints(list(range(len(lengths))))}


def long_batch(full):
    """Lengths whose last request lies wholly beyond the first `ROWS` tokens."""
    return [(ROWS if full else 128) // 64] * 64 + [70]


@pytest.mark.gluon_too
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_slot_4096_with_32_heads(rule, full):
    heads, last = (Heads(16, 32, 128, 128), 4096) if full else (cases.SMALL, 5)
    pooled = {"state": noise(last + 1, *cases.pool(0, heads).shape[1:]), "slots": ints([last, 0])}
    prefill = cases.tokens(rule, 75, heads=heads) | {"cu_seqlens": boundaries([70, 5])}
    check_sampled(plait.delta_prefill, prefill | pooled, [0, 1])
    decode = cases.tokens(rule, 2, heads=heads) | pooled
    check_sampled(plait.delta_decode, decode, [0, 1])
    # A flush of an empty ring is a plain step.
    check_sampled(plait.delta_decode, decode, [0, 1], ring=cases.with_ring(decode, 4, [0, 0], flush=[1, 1])["ring"])


def far_apart(case, memory):
    """Moves each batch and pool into `memory`, with rows so far apart that the third is past 32 bits at full size."""
    stride, free = (len(memory) - ROW_BYTES) // 8, 0  # the third row of fp32 starts 8 strides' worth of bytes in

    def move(name, x):
        nonlocal free
        if not (cases.is_per_request(name) or cases.is_per_slot(name)):
            return x
        start, free = free, free + 1024 * (1 + x[0].nbytes // 1024)
        return memory[start:].view(x.dtype).as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x)

    return cases.map_named(move, case)


def roomy_memory(full):
    return torch.empty(8 * (2**30 if full else ROW_BYTES) + ROW_BYTES, dtype=torch.uint8, device=DEVICE)


def three_slots(case):
    return case | {"state": case["state"][:3], "slots": ints([1, 0, 2])}


@pytest.mark.gluon_too
def test_fused_decode_with_rows_beyond_32_bits(full):
    memory = roomy_memory(full)
    for rule, cursors in (("gdn softplus", [0, 3, 2]), ("kda bounded", [0, 3, 2]), ("kda bounded", [0, 2, 3])):
        case = cases.with_ring(cases.fused(three_slots(cases.decode_case(rule, 3))), 4, cursors)
        check(plait.delta_decode, far_apart(case, memory))


@pytest.mark.gluon_too
def test_speculation_with_rows_beyond_32_bits(full):
    memory = roomy_memory(full)
    case = draft_cases.with_everything(three_slots(draft_cases.verify_case("kda bounded")), cursors=[0, 3, 1])
    draft_cases.check_verify(far_apart(case | {"drafts": draft_cases.room_for(case)}, memory))
    for last in (1, 4):  # the last request appends, and then flushes
        commit = draft_cases.commit_case(case, [2, 0, last])
        draft_cases.check_effects(plait.delta_commit, far_apart(commit, memory))
    draft_cases.check_effects(plait.replay_advance, far_apart(draft_cases.for_op(plait.replay_advance, commit), memory))
    draft_cases.check_effects(plait.replay_flush, far_apart(draft_cases.for_op(plait.replay_flush, commit), memory))


@pytest.mark.gluon_too
def test_speculation_of_more_requests_than_a_grid_axis_holds(full):
    def serve(ops, case):
        out, _ = draft_cases.speculate(ops, **case)
        cursors = case["ring"].cursor.clone()
        ops.replay_flush(case["state"], case["ring"], case["slots"])
        ops.replay_reset(case["ring"], case["slots"])
        return out, case["state"], case["conv"].state, cursors, case["ring"].cursor

    def repeated(name, x):
        copies = 22_000 if full else 2
        return x.repeat(copies, *[1] * (x.dim() - 1)) if cases.is_per_request(name) or cases.is_per_slot(name) else x

    heads = cases.USUAL._replace(value_heads=1)
    case = draft_cases.verify_case("kda bounded", slots=[0, 1, 2], heads=heads)
    case |= {"state": cases.pool(3, heads), "last": ints([4, 1, 2])}
    case = cases.with_ring(cases.fused(case), 4, [1, 0, 1])
    many = cases.map_named(repeated, case)
    many["slots"] = ints(list(range(len(many["q"]))))
    for x, want in zip(serve(plait, many), serve(reference, case), strict=True):
        for rows in (x[:3], x[-3:]):
            assert_close(rows, want, 1e-2)


def test_conv_slot_beyond_32_bits(full):
    state = noise(3, 2**30 if full else 256)[:, :120].view(3, 40, 3)
    check(plait.causal_conv, cases.conv_case([9, 2], slots=[2, 0]) | {"state": state})


@pytest.mark.gluon_too
@pytest.mark.parametrize(("requests", "value_heads"), [(2048, 32), (1024, 64), (66_000, 2)])
def test_more_programs_than_a_grid_axis_holds(requests, value_heads, full):
    requests, heads = requests if full else 3, cases.USUAL._replace(key_heads=2, value_heads=value_heads)
    sampled = [0, requests // 2, requests - 1]
    state = noise(requests, value_heads, heads.value_dim, heads.key_dim, dtype=torch.float32)
    pooled = {"state": state, "slots": ints(list(range(requests)))}
    for rule in ("gdn", "kda bounded"):
        prefill = cases.tokens(rule, 2 * requests, heads=heads) | ragged([2] * requests)
        check_sampled(plait.delta_prefill, prefill | pooled, sampled)
        check_sampled(plait.delta_decode, cases.tokens(rule, requests, heads=heads) | pooled, sampled)


def test_conv_of_more_requests_than_a_grid_axis_holds(full):
    requests = 66_000 if full else 3
    case = {"x": noise(2 * requests, 40), "weight": noise(40, 4), "state": noise(requests, 40, 3)}
    check_sampled(plait.causal_conv, case | ragged([2] * requests), [0, requests - 1])


@pytest.mark.gluon_too
def test_prefill_of_more_than_2_to_the_31_values(full):
    lengths, value_heads = long_batch(full), 64 if full else 2
    total = sum(lengths)
    gates = torch.rand(2, total, value_heads, device=DEVICE)
    case = {"q": noise(total, 1, 128), "k": noise(total, 1, 128), "v": noise(total, value_heads, 128)}
    case |= {"g": -0.05 * gates[0], "beta": gates[1], "state": noise(65, value_heads, 128, 128, dtype=torch.float32)}
    check_sampled(plait.delta_prefill, case | ragged(lengths), [64], out=case["v"])


@pytest.mark.gluon_too
def test_kda_prefill_on_slices_of_wide_rows(full):
    lengths = long_batch(full)
    q, k, v, g, beta, out = noise(sum(lengths), 64, 128)[:, :10].split([1, 1, 2, 2, 2, 2], dim=1)
    case = cases.tokens("kda bounded", 0, heads=cases.SQUARE) | {"q": q, "k": k, "v": v, "g": g, "beta": beta[..., 0]}
    check_sampled(plait.delta_prefill, case | {"state": cases.pool(65, cases.SQUARE)} | ragged(lengths), [64], out=out)


def test_conv_of_more_than_2_to_the_31_values(full):
    lengths = long_batch(full)
    case = {"x": noise(sum(lengths), 8192), "weight": noise(8192, 4), "state": noise(65, 8192, 3)}
    check_sampled(plait.causal_conv, case | ragged(lengths), [64])


def test_norm_of_more_than_2_to_the_31_values(full):
    x, weight = noise(sum(long_batch(full)), 64, 128), noise(128)
    out = plait.gated_norm(x, x, weight)
    for rows in (slice(0, 4), slice(-4, None)):
        assert_close(out[rows], reference.gated_norm(x[rows], x[rows], weight))


@pytest.mark.gluon_too
@pytest.mark.parametrize("beta_range", [(0.99, 0.99), (0.5, 0.5), (0, 1), (0, 2)], ids=str)
@pytest.mark.parametrize("decay", [0, -1e-5, -1e-4])
@pytest.mark.parametrize("rule", cases.FINAL)
def test_one_key_16384_times(rule, decay, beta_range, full):
    case = cases.prefill_case(rule, [16_384 if full else 256], has_state=[False], heads=cases.SQUARE)
    case["k"] = case["k"][:1].expand_as(case["k"]).contiguous()
    case["g"].fill_(decay)
    case["beta"].uniform_(*beta_range)
    expected = cases.map_tensors(lambda x: x.cpu().clone(), case)  # tiny steps are faster on the CPU
    want, out = reference.delta_prefill(**expected), plait.delta_prefill(**case)
    assert_close(out, want)
    assert_close(out[-64:], want[-64:])
    assert_close(case["state"][1], expected["state"][1], 1e-2)
