import math

import pytest
import torch

from plait import ReplayRing, reference
from plait.compat import sglang
from plait.core.op import record_choices
from tests.compat.cases import HV, H, K, V, changed, inputs, last_strided, on_meta, phrase_id, raises
from tests.delta.cases import SMALL, SQUARE, Heads, nans, pool
from tests.support import assert_close, ints, randn

GDN, KDA = sglang.fused_recurrent_gated_delta_rule_packed_decode, sglang.fused_recurrent_kda_packed_decode
HELION, HELION_RING = (
    sglang.helion_fused_recurrent_kda_packed_decode,
    sglang.helion_fused_recurrent_kda_replayssm_decode,
)
RING = sglang.fused_recurrent_linear_replayssm_decode
PACKED = [(GDN, "gdn softplus"), (KDA, "kda softplus"), (KDA, "kda bounded"), (HELION, "kda bounded")]
REPLAY = [(RING, "gdn softplus"), (RING, "kda softplus"), (HELION_RING, "kda softplus"), (HELION_RING, "kda bounded")]
SLOTS, RECORDS = [3, -1, 0, -1], 4


def step(function, rule, heads=SMALL):
    """The drop-in's arguments for a step of four rows, and the reference's."""
    (q, k, v, g, beta), options = inputs(rule, len(SLOTS), heads=heads)
    A_log, dt_bias, lower_bound = options["gate"]
    arguments = {
        "mixed_qkv": torch.cat([x.flatten(1) for x in (q, k, v)], 1),
        "a": g.flatten(1),
        "b": beta,
        "A_log": A_log,
        "dt_bias": dt_bias.flatten(),
        "scale": 0.3,
        "initial_state": pool(4, heads),
        "out": nans(len(SLOTS), 1, *v.shape[1:], dtype=v.dtype),
        "ssm_state_indices": ints(SLOTS),
        "use_qk_l2norm_in_kernel": True,
    }
    if lower_bound is not None:
        arguments["lower_bound"] = lower_bound
    if function in (RING, HELION_RING):
        arguments |= {
            "d_cache": nans(4, HV, RECORDS, V),
            "k_cache": nans(4, H, RECORDS, K),
            "g_cache": nans(4, HV, RECORDS, *g.shape[2:]),
            "write_pos": ints([0] * len(SLOTS)),
        }
    if function is RING and rule.startswith("kda"):
        arguments |= {"a": g, "dt_bias": dt_bias, "is_kda": True}
    native = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "slots": ints(SLOTS), "scale": 0.3}
    return arguments, native | options


@pytest.mark.parametrize(("function", "rule"), PACKED)
@pytest.mark.parametrize("normalize", [True, False])
def test_packed_decode(backend, function, rule, normalize):
    arguments, native = step(function, rule)
    if not normalize:
        del arguments["use_qk_l2norm_in_kernel"]
    # One projection's output, so every row stride is the whole width.
    names = ("mixed_qkv", "a", "b")
    parts = torch.cat([arguments[name] for name in names], 1).split([arguments[name].shape[1] for name in names], 1)
    arguments |= dict(zip(names, parts, strict=True))
    before, expected = arguments["initial_state"].clone(), arguments["initial_state"].clone()
    with record_choices() as choices:
        out, state = function(**arguments)
    assert len(choices) == 1
    assert out is arguments["out"]
    assert state is arguments["initial_state"]
    assert_close(out[:, 0], reference.delta_decode(**native, state=expected, normalize_qk=normalize))
    assert_close(state, expected)
    assert torch.equal(state[1:3], before[1:3])
    assert not out[1::2].any()


def test_several_key_heads_are_unpacked_in_order():
    arguments, native = step(KDA, "kda softplus", Heads(2, 6, K, V))
    expected = reference.delta_decode(**native, state=arguments["initial_state"].clone())
    assert_close(KDA(**arguments)[0][:, 0], expected)


@pytest.mark.parametrize(("given", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_out_has_its_own_dtype(given, wanted):
    arguments, native = step(GDN, "gdn softplus")
    out, expected = arguments["out"].to(wanted), arguments["initial_state"].clone()
    result, state = GDN(**arguments | {"mixed_qkv": arguments["mixed_qkv"].to(given), "out": out})
    assert result is out
    assert_close(out[:, 0], reference.delta_decode(**native, state=expected))
    assert_close(state, expected)


def test_a_pool_with_gaps_is_updated_where_it_lies(backend):
    arguments, native = step(GDN, "gdn softplus", SQUARE)
    expected = arguments["initial_state"]
    storage = torch.cat([expected.flatten(1), nans(4, 4096)], 1)
    GDN(**arguments | {"initial_state": storage[:, :-4096].view(expected.shape)})
    reference.delta_decode(**native, state=expected)
    assert_close(storage[:, :-4096], expected.flatten(1))
    assert storage[:, -4096:].isnan().all()


@pytest.mark.parametrize(("function", "rule"), REPLAY)
def test_replay_equals_plain_decode_across_flushes(backend, function, rule):
    first, _ = step(function, rule)
    memory = {name: first[name] for name in ("initial_state", "d_cache", "k_cache", "g_cache")}
    expected, cursors = memory["initial_state"].clone(), ints([0] * 4)
    for flush in ([0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]):
        arguments, native = step(function, rule)
        checkpoint = memory["initial_state"].clone()
        out, state = function(**arguments | memory | {"write_pos": cursors, "force_flush": ints(flush)})
        assert_close(out[:, 0], reference.delta_decode(**native, state=expected))
        flushed = (cursors == RECORDS - 1) | ints(flush).bool()
        for row in (0, 2):
            slot = SLOTS[row]
            assert_close(state[slot], *((expected[slot], 1e-2) if flushed[row] else (checkpoint[slot], 0)))
        cursors = (cursors + 1).masked_fill(flushed, 0)


def test_helion_replay_takes_unflattened_gates_and_writes_records():
    arguments, native = step(HELION_RING, "kda softplus")
    arguments |= {"a": native["g"], "dt_bias": native["gate"].dt_bias}
    ring = ReplayRing(*(arguments[name].clone() for name in ("d_cache", "k_cache", "g_cache", "write_pos")))
    expected = reference.delta_decode(**native, state=arguments["initial_state"].clone(), ring=ring)
    assert_close(HELION_RING(**arguments)[0][:, 0], expected)
    for name, records in zip(("d_cache", "k_cache", "g_cache"), ring, strict=False):
        assert_close(arguments[name].nan_to_num(), records.nan_to_num(), 1e-3)


@pytest.mark.parametrize(("function", "rule"), PACKED + REPLAY)
def test_beta_is_not_rounded_to_the_dtype_of_b(backend, function, rule):
    arguments, _ = step(function, rule)
    arguments["initial_state"].zero_()
    arguments["mixed_qkv"].fill_(1)
    arguments["b"].fill_(0.5)
    if "write_pos" in arguments:
        arguments["force_flush"] = ints([1] * 4)
    _, state = function(**arguments)
    assert state[3].mean().item() * K**0.5 == pytest.approx(0.622459, abs=2e-5)


@pytest.mark.parametrize("function", [KDA, HELION, HELION_RING])
def test_the_bounded_gate_is_the_bound_times_a_sigmoid(backend, function):
    arguments, _ = step(function, "kda bounded")
    for name in ("mixed_qkv", "a", "A_log", "dt_bias"):
        arguments[name].zero_()
    if function is HELION_RING:
        arguments["force_flush"] = ints([1] * 4)
    before = arguments["initial_state"].clone()
    assert_close(function(**arguments)[1][3], before[3] * math.exp(-2.5))


@pytest.mark.parametrize("function", [GDN, KDA])
def test_no_rows(function):
    arguments, _ = step(function, "gdn softplus" if function is GDN else "kda softplus")
    arguments |= {name: arguments[name][:0] for name in ("mixed_qkv", "a", "b", "out", "ssm_state_indices")}
    assert function(**arguments)[0].shape == (0, 1, HV, V)


@pytest.mark.parametrize(("function", "rule"), [PACKED[0], *REPLAY[:3]])
def test_a_missing_tensor_is_named(function, rule):
    arguments, _ = step(function, rule)
    for name in [name for name, x in arguments.items() if torch.is_tensor(x)]:
        raises(ValueError, f"`{name}` must be a tensor, got NoneType", function, arguments | {name: None})


def leading_axis(x):
    return x[None]


def fewer_rows(x):
    return x[:-1]


def narrower(x):
    return x[..., :-1]


# In the order that they are made.
PACKED_CHECKS = [
    ("`mixed_qkv` must be a 2D tensor (got ndim=3)", "mixed_qkv", leading_axis),
    ("`mixed_qkv` must be contiguous", "mixed_qkv", last_strided),
    ("`a` must be a 2D tensor", "a", leading_axis),
    ("`b` must be a 2D tensor", "b", leading_axis),
    ("`a` must be contiguous", "a", last_strided),
    ("`b` must be contiguous", "b", last_strided),
    ("`A_log` must be a 1D tensor", "A_log", leading_axis),
    ("`dt_bias` must be a 1D tensor", "dt_bias", leading_axis),
    ("`A_log` must be contiguous", "A_log", last_strided),
    ("`dt_bias` must be contiguous", "dt_bias", last_strided),
    ("`ssm_state_indices` must be a 1D tensor", "ssm_state_indices", leading_axis),
    ("`out` must be contiguous", "out", last_strided),
    ("`A_log` must be on the same device", "A_log", on_meta),
    ("`a` must have the batch size", "a", fewer_rows),
    ("`b` must have the batch size", "b", fewer_rows),
    ("`ssm_state_indices` must have the batch size", "ssm_state_indices", fewer_rows),
    ("`initial_state` must be a 4D tensor (got ndim=5)", "initial_state", leading_axis),
    ("`initial_state` must be contiguous", "initial_state", last_strided),
    ("`a` must have shape", "a", narrower),
    ("`b` must have shape", "b", narrower),
    ("`A_log` must have shape", "A_log", narrower),
    ("`dt_bias` must have shape", "dt_bias", narrower),
    ("`out` must have shape", "out", lambda out: out.squeeze(1)),
    (f"not a positive multiple of 2 * {K}", "mixed_qkv", narrower),
    ("leaves 0 columns", "mixed_qkv", lambda x: x[:, : HV * V]),
    ("3 key heads, which do not divide", "mixed_qkv", lambda x: randn(4, 6 * K + HV * V)),
]


@pytest.mark.parametrize(("function", "rule"), [PACKED[0], PACKED[1], PACKED[3], REPLAY[0]])
@pytest.mark.parametrize("index", range(len(PACKED_CHECKS)))
def test_each_packed_check_precedes_the_later_ones(function, rule, index):
    phrase = PACKED_CHECKS[index][0]
    # Each argument gets the first of its faults from here on.
    changes = {name: change for _, name, change in reversed(PACKED_CHECKS[index:])}
    raises(ValueError, phrase, function, changed(step(function, rule)[0], changes))


@pytest.mark.parametrize(("function", "rule"), REPLAY[:3])
@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("`initial_state` must be a 4D tensor (got ndim=5)", {"initial_state": leading_axis}),
        ("`mixed_qkv` must be a 2D tensor", {"mixed_qkv": leading_axis}),
        ("`write_pos` must be int32", {"write_pos": torch.Tensor.long}),
        ("`write_pos` must be int32 of shape [4]", {"write_pos": fewer_rows}),
        ("`force_flush` must be int32", {"force_flush": ints([0] * 4, torch.bool)}),
        ("`force_flush` must be int32 of shape [4]", {"force_flush": ints([0])}),
        ("`d_cache` must be a 4D tensor", {"d_cache": leading_axis}),
        ("`d_cache` must have shape", {"d_cache": narrower}),
        ("`k_cache` must have shape", {"k_cache": nans(4, HV, RECORDS, K)}),
        ("`g_cache` must have shape", {"g_cache": narrower}),
        ("`g_cache` must be float32", {"g_cache": torch.Tensor.bfloat16}),
        ("ring is (d_cache, ", {"k_cache": on_meta}),
    ],
    ids=phrase_id,
)
def test_ring_checks(function, rule, phrase, changes):
    raises(ValueError, phrase, function, changed(step(function, rule)[0], changes))


@pytest.mark.parametrize(
    ("function", "phrase", "changes"),
    [
        (RING, "`a` must have shape [B, HV, K]", {"a": lambda a: a.flatten(1)}),
        (RING, "`dt_bias` must have shape [HV, K]", {"dt_bias": torch.flatten}),
        (RING, "`a` must be a contiguous", {"a": last_strided}),
        (HELION_RING, "`a` must be a contiguous 2D or 3D", {"a": last_strided}),
        (HELION_RING, "`dt_bias` must be a contiguous 1D or 2D", {"dt_bias": lambda x: x[None, None]}),
    ],
    ids=phrase_id,
)
def test_kda_replay_gate_checks(function, phrase, changes):
    raises(ValueError, phrase, function, changed(step(function, "kda softplus")[0], changes))
