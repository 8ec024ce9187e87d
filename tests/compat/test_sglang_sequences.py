import pytest
import torch

from plait import reference
from plait.compat import sglang
from plait.core.op import record_choices
from plait.delta.options import Snapshot
from tests.compat.cases import HV, TOLERANCE, H, K, V, changed, inputs, phrase_id, raises
from tests.delta.cases import Heads, nans, pool, uniform
from tests.support import assert_close, boundaries, ints

RECURRENT_GDN, CHUNK_GDN = sglang.fused_recurrent_gated_delta_rule, sglang.chunk_gated_delta_rule
RECURRENT_KDA, CHUNK_KDA = sglang.fused_recurrent_kda, sglang.chunk_kda
RULES = {RECURRENT_GDN: "gdn", CHUNK_GDN: "gdn", RECURRENT_KDA: "kda", CHUNK_KDA: "kda"}
SHAPES = pytest.mark.parametrize(("batch", "lengths"), [(2, [1]), (2, [66]), (1, [2, 0, 1])])


def sequences(rule, batch, lengths):
    x, _ = inputs(rule, batch, sum(lengths))
    return x, pool(batch * len(lengths)), boundaries(lengths) if batch == 1 else None


def spaced_pool(slots):
    """A pool whose slots lie apart, and the gaps between them."""
    storage = torch.cat([pool(slots).flatten(1), nans(slots, 32)], 1)
    return storage[:, :-32].view(slots, HV, V, K), storage[:, -32:]


@SHAPES
def test_recurrent_gdn_returns_a_new_state(backend, batch, lengths):
    x, state, cu_seqlens = sequences("gdn", batch, lengths)
    initial = state.clone()
    with record_choices() as choices:
        o, final = RECURRENT_GDN(*x, None, initial, True, cu_seqlens, True)
    assert [choice.op for choice in choices] == ["delta_decode" if lengths == [1] else "delta_prefill"]
    assert torch.equal(initial, state)
    assert_close(o, reference.delta_prefill(*x, state, cu_seqlens=cu_seqlens))
    assert_close(final, state, TOLERANCE)


def test_recurrent_gdn_defaults():
    (q, k, v, g, beta), _ = inputs("gdn", 2, 3)
    o, final = RECURRENT_GDN(q, 0.15 * k, v, g)
    assert final is None
    assert_close(o, reference.delta_prefill(q, 0.15 * k, v, g, torch.ones_like(beta), normalize_qk=False))


@SHAPES
@pytest.mark.parametrize("in_place", [True, False])
def test_recurrent_kda(backend, batch, lengths, in_place):
    x, state, cu_seqlens = sequences("kda", batch, lengths)
    initial = state.clone()
    o, final = RECURRENT_KDA(
        *x, 0.3, initial, cu_seqlens=cu_seqlens, **({} if in_place else {"inplace_final_state": False})
    )
    assert final is initial if in_place else torch.equal(initial, state)
    assert_close(o, reference.delta_prefill(*x, state, cu_seqlens=cu_seqlens, scale=0.3))
    assert_close(final, state, TOLERANCE)


def test_recurrent_kda_without_a_state_starts_from_zero():
    x, state, _ = sequences("kda", 2, [3])
    o, final = RECURRENT_KDA(*x)
    assert_close(o, reference.delta_prefill(*x, state.zero_()))
    assert_close(final, state, TOLERANCE)


@pytest.mark.parametrize("update", [True, False])
def test_chunk_gdn_on_a_strided_pool_with_padding(backend, update):
    lengths, slots = [65, 3, 0, 64], ints([3, -1, 1, 0])
    x, _ = inputs("gdn", 1, sum(lengths))
    state, gaps = spaced_pool(4)
    before, expected, expected_h, cu_seqlens = state.clone(), state.clone(), pool(4), boundaries(lengths)
    o, final, h = CHUNK_GDN(*x, None, state, slots, cu_seqlens, False, True, update)
    options = {"cu_seqlens": cu_seqlens, "slots": slots, "compute_padding": True, "update_state": update}
    expected_o = reference.delta_prefill(*x, expected, chunk_states=expected_h, **options)
    assert_close(o, expected_o)
    assert_close(o[:, 65:68], expected_o[:, 65:68])
    assert_close(state, expected, TOLERANCE if update else 0)
    assert torch.equal(state[1:3], before[1:3])
    assert gaps.isnan().all()
    assert (final, h.shape, h.dtype) == (None, (1, 6, HV, V, K), torch.bfloat16)
    assert_close(h[0, :4], expected_h)


def test_chunk_gdn_on_a_dense_batch_without_l2_norm():
    x, state, _ = sequences("gdn", 2, [65])
    x[1] *= 0.15
    expected, expected_h, slots = state.clone(), pool(4), ints([1, 0])
    o, _, h = CHUNK_GDN(*x, 0.4, state, slots)
    options = {"slots": slots, "scale": 0.4, "normalize_qk": False, "chunk_states": expected_h}
    assert_close(o, reference.delta_prefill(*x, expected, **options))
    assert_close(h, expected_h.unflatten(0, (2, 2)))


@pytest.mark.parametrize("rule", ["kda", "kda softplus", "kda bounded"])
def test_chunk_kda_with_every_output(backend, rule):
    lengths, slots, tracked = [70, 3, 64], ints([2, -1, 0]), ints([1, -1, 0])
    x, options = inputs(rule, 1, sum(lengths))
    raw = {}
    if options:
        A_log, dt_bias, lower_bound = options["gate"]
        raw = {"A_log": A_log.view(1, 1, HV, 1), "dt_bias": dt_bias.flatten(), "lower_bound": lower_bound}
    (state, gaps), track_state, cu_seqlens = spaced_pool(3), nans(3, HV, V, K), boundaries(lengths)
    v, expected, expected_h, snapshot = x[2].clone(), state.clone(), pool(4), Snapshot(pool(3), tracked)
    o, h = CHUNK_KDA(
        *x,
        None,
        state,
        slots,
        True,
        cu_seqlens,
        output_intermediate_states=True,
        track_state=track_state,
        track_chunk_idx=tracked,
        beta_is_raw=bool(raw),
        chunk_indices=ints([[0, 0], [0, 1], [1, 0], [2, 0]]),
        **raw,
    )
    assert torch.equal(x[2], v)
    options |= {"cu_seqlens": cu_seqlens, "slots": slots, "compute_padding": True}
    assert_close(o, reference.delta_prefill(*x, expected, chunk_states=expected_h, snapshot=snapshot, **options))
    assert_close(state, expected, TOLERANCE)
    assert_close(h, expected_h[None])
    assert_close(track_state[0], snapshot.states[0], TOLERANCE)
    assert torch.equal(track_state[2], snapshot.states[2])
    assert track_state[1].isnan().all()
    assert gaps.isnan().all()


def test_chunk_kda_defaults_return_only_o_and_skip_the_l2_norm():
    x, state, _ = sequences("kda", 2, [3])
    x[1] *= 0.15
    expected = reference.delta_prefill(*x, state.clone(), scale=0.4, normalize_qk=False)
    assert_close(CHUNK_KDA(*x, 0.4, state, ints([0, 1]), unknown=1, state_v_first=True), expected)


def arguments_of(rule, heads=None, batch=1):
    x, _ = inputs(rule, batch, 3, **({"heads": heads} if heads else {}))
    return dict(zip(("q", "k", "v", "g", "beta"), x, strict=True))


BATCH = "The batch size is expected to be 1 rather than 2"
FP32 = dict.fromkeys("qkv", torch.Tensor.float)
HUGE = Heads(H, HV, 264, V)


@pytest.mark.parametrize(
    ("function", "kind", "phrase", "changes"),
    [
        *[(function, ValueError, BATCH, arguments_of(rule, batch=2)) for function, rule in RULES.items()],
        *[(function, ValueError, "initial_state", {"initial_state": lambda x: x.mT}) for function in RULES],
        (RECURRENT_GDN, ValueError, "The number of initial states", {"initial_state": pool(3)}),
        (RECURRENT_GDN, AssertionError, "scale must be positive", {"scale": 0.0}),
        (RECURRENT_GDN, ValueError, "one decay per head", {"g": uniform(1, 3, HV, K)}),
        (RECURRENT_KDA, ValueError, "one per key channel", {"g": uniform(1, 3, HV)}),
        (
            RECURRENT_KDA,
            ValueError,
            "state has shape",
            {"beta": uniform(1, 3, HV, V), "initial_state": lambda x: x[:, :1]},
        ),
        (RECURRENT_KDA, NotImplementedError, "state_v_first=False", {"state_v_first": False}),
        (RECURRENT_KDA, NotImplementedError, "ssm_state_indices", {"ssm_state_indices": ints([1, 0])}),
        (CHUNK_GDN, ValueError, "The number of initial states", {"initial_state_indices": ints([0])}),
        (CHUNK_GDN, AssertionError, "float32", FP32),
        (CHUNK_GDN, AssertionError, "must share", {"v": torch.Tensor.half}),
        (CHUNK_GDN, AssertionError, "beta must be of shape", {"beta": lambda beta: beta[0]}),
        (CHUNK_GDN, AssertionError, "above 256", arguments_of("gdn", HUGE)),
        (CHUNK_GDN, DeprecationWarning, "head_first", {"head_first": True}),
        (CHUNK_GDN, ValueError, "one decay per head", {"g": uniform(1, 3, HV, K)}),
        (CHUNK_GDN, ValueError, "slots is initial_state_indices here", {"initial_state_indices": uniform(2)}),
        (CHUNK_KDA, AssertionError, "above 256", arguments_of("kda", HUGE)),
        (CHUNK_KDA, AssertionError, "together", {"track_state": pool(2)}),
        (CHUNK_KDA, AssertionError, "together", {"track_chunk_idx": ints([0, 0])}),
        (CHUNK_KDA, AssertionError, "must be fp32", {"track_state": pool(2).half(), "track_chunk_idx": ints([0, 0])}),
        (CHUNK_KDA, ValueError, "one per key channel", {"g": uniform(1, 3, HV)}),
        (CHUNK_KDA, NotImplementedError, "allow_neg_eigval", {"allow_neg_eigval": True}),
        (CHUNK_KDA, NotImplementedError, "inplace_update=False", {"inplace_update": False}),
        (CHUNK_KDA, NotImplementedError, "transpose_state_layout=False", {"transpose_state_layout": False}),
        (CHUNK_KDA, NotImplementedError, "return_intermediate_states", {"return_intermediate_states": True}),
    ],
    ids=phrase_id,
)
def test_checks(function, kind, phrase, changes):
    arguments = arguments_of(RULES[function]) | {"initial_state": pool(2), "cu_seqlens": boundaries([1, 2])}
    raises(kind, phrase, function, changed(arguments, changes))
