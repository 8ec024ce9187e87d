import pytest
import torch

from plait import Gate, reference
from plait.compat import fla
from plait.core.op import record_choices
from tests.compat.cases import HV, TOLERANCE, H, K, V, changed, inputs, phrase_id, raises
from tests.delta.cases import WIDE, Heads, pool, uniform
from tests.support import assert_close, boundaries, randn

RECURRENT_GDN, CHUNK_GDN = fla.fused_recurrent_gated_delta_rule, fla.chunk_gated_delta_rule
RECURRENT_KDA, CHUNK_KDA = fla.fused_recurrent_kda, fla.chunk_kda
RULES = {RECURRENT_GDN: "gdn", CHUNK_GDN: "gdn", RECURRENT_KDA: "kda", CHUNK_KDA: "kda"}
every_function = pytest.mark.parametrize("function", RULES)
NORMALIZED = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}


def named(x):
    return dict(zip(("q", "k", "v", "g", "beta"), x, strict=True))


def raw_flags(gate):
    bound = {} if gate.lower_bound is None else {"lower_bound": gate.lower_bound}
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return {"A_log": gate.A_log, "dt_bias": gate.dt_bias.flatten()} | flags | bound


@every_function
@pytest.mark.parametrize("tokens", [1, 70])
def test_dense_batch_leaves_its_inputs_alone(backend, function, tokens):
    x, _ = inputs(RULES[function], 2, tokens)
    state = pool(2)
    arguments = named(x) | {"initial_state": state.mT.contiguous()}
    before = {name: tensor.clone() for name, tensor in arguments.items()}
    with record_choices() as choices:
        o, final = function(**arguments, **NORMALIZED)
    assert [choice.op for choice in choices] == ["delta_decode" if tokens == 1 else "delta_prefill"]
    assert_close(o, reference.delta_prefill(*x, state))
    assert_close(final, state.mT, TOLERANCE)
    assert (o.dtype, final.dtype, final.is_contiguous()) == (torch.bfloat16, torch.float32, True)
    assert all(torch.equal(arguments[name], before[name]) for name in before)


@every_function
@pytest.mark.parametrize("lengths", [[66, 0, 5], [2, 0, 1]])
def test_packed_sequences_with_raw_gates(backend, function, lengths):
    x, options = inputs(RULES[function] + (" bounded" if function is CHUNK_KDA else " softplus"), 1, sum(lengths))
    state, cu_seqlens = pool(3), boundaries(lengths, torch.int64)
    flags = raw_flags(options["gate"]) | NORMALIZED
    o, final = function(**named(x), initial_state=state, cu_seqlens=cu_seqlens, state_v_first=True, **flags)
    assert torch.equal(final[1], state[1])
    assert_close(o, reference.delta_prefill(*x, state, cu_seqlens=cu_seqlens, **options))
    assert_close(final, state, TOLERANCE)


@every_function
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("has_initial", "wants_final"), [(False, False), (False, True), (True, False)])
def test_optional_states(function, tokens, has_initial, wants_final):
    x, _ = inputs(RULES[function], 2, tokens)
    state = pool(2) * has_initial
    initial = state.mT.clone()
    o, final = function(
        **named(x),
        initial_state=initial if has_initial else None,
        output_final_state=wants_final,
        use_qk_l2norm_in_kernel=True,
    )
    assert torch.equal(initial, state.mT)
    assert_close(o, reference.delta_prefill(*x, state))
    if wants_final:
        assert_close(final, state.mT, TOLERANCE)
    else:
        assert final is None


@every_function
@pytest.mark.parametrize("tokens", [1, 3])
def test_scale_doubled_beta_and_no_l2_norm(backend, function, tokens):
    x, _ = inputs(RULES[function], 2, tokens)
    x[1] *= 0.15
    state = pool(2)
    flags = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "output_final_state": True}
    o, _ = function(**named(x), scale=0.7, initial_state=state.mT, **flags)
    assert_close(o, reference.delta_prefill(*x, state, scale=0.7, beta_gate="double_sigmoid", normalize_qk=False))


@pytest.mark.parametrize(("prefill", "decode"), [(CHUNK_GDN, RECURRENT_GDN), (CHUNK_KDA, RECURRENT_KDA)])
@pytest.mark.parametrize("v_first", [False, True])
def test_prefill_then_decode_in_both_layouts(backend, prefill, decode, v_first):
    x, _ = inputs(RULES[prefill], 1, 66, heads=WIDE)
    state = pool(1, WIDE)
    flags = NORMALIZED | {"state_v_first": v_first}
    first, carried = prefill(**named(t[:, :65] for t in x), initial_state=state if v_first else state.mT, **flags)
    last, final = decode(**named(t[:, 65:] for t in x), initial_state=carried, **flags)
    expected = reference.delta_prefill(*x, state)
    assert_close(first, expected[:, :65])
    assert_close(last, expected[:, 65:])
    assert_close(final, state if v_first else state.mT, TOLERANCE)


@every_function
@pytest.mark.parametrize("v_first", [False, True])
def test_the_old_layout_name_works_and_warns(function, v_first):
    x, _ = inputs(RULES[function], 2, 3)
    state = pool(2)
    initial = state if v_first else state.mT
    with pytest.warns(DeprecationWarning, match="state_v_first") as warned:
        _, final = function(**named(x), initial_state=initial, transpose_state_layout=v_first, **NORMALIZED)
    assert __file__ in [warning.filename for warning in warned]
    reference.delta_prefill(*x, state)
    assert_close(final, initial, TOLERANCE)


@pytest.mark.parametrize("function", [RECURRENT_KDA, CHUNK_KDA])
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("has_parameters", [False, True])
def test_the_bounded_gate_is_the_bound_times_a_sigmoid(function, tokens, has_parameters):
    (q, k, v, g, beta), _ = inputs("kda", 1, tokens)
    state = pool(1)
    parameters = {"A_log": 0 * uniform(1, 1, HV, 1), "dt_bias": 0 * uniform(HV * K)} if has_parameters else {}
    flags = {"use_gate_in_kernel": True, "lower_bound": -5.0, "state_v_first": True} | parameters | NORMALIZED
    _, final = function(q, k, v, 0 * g, 0 * beta, initial_state=state, **flags)
    assert_close(final.double(), state.double() * torch.tensor(-2.5 * tokens).exp(), 5e-3)


@pytest.mark.parametrize("function", [CHUNK_GDN, RECURRENT_GDN, CHUNK_KDA, RECURRENT_KDA])
def test_gate_parameters_count_only_with_their_flag(function):
    x, _ = inputs(RULES[function], 2, 3)
    o, _ = function(**named(x), A_log=uniform(HV), dt_bias=uniform(HV), use_cache=True, **NORMALIZED)
    assert_close(o, reference.delta_prefill(*x))


@pytest.mark.parametrize("tokens", [1, 5])
def test_missing_g_and_beta_mean_no_decay_and_one(backend, tokens):
    (q, k, v, g, beta), _ = inputs("gdn", 2, tokens)
    state = pool(2)
    o, final = RECURRENT_GDN(q, k, v, initial_state=state.mT, **NORMALIZED)
    assert_close(o, reference.delta_prefill(q, k, v, 0 * g, torch.ones_like(beta), state))
    assert_close(final, state.mT, TOLERANCE)


@pytest.mark.parametrize("head_decay", ["none", "final", "raw"])
def test_gk_adds_to_the_decay_of_the_head(backend, head_decay):
    (q, k, v, gk, beta), _ = inputs("kda", 2, 5)
    gk, g, flags, state = 10 * gk, -uniform(2, 5, HV), {}, pool(2)
    total = gk + g[..., None]
    if head_decay == "none":
        g, total = None, gk
    if head_decay == "raw":
        gate = Gate(uniform(HV), uniform(HV))
        flags = {"use_gate_in_kernel": True, "A_log": gate.A_log, "dt_bias": gate.dt_bias}
        total = gk - (gate.A_log.exp() * (g + gate.dt_bias).exp().log1p())[..., None]
    o, final = RECURRENT_GDN(q, k, v, g, gk, None, beta, initial_state=state.mT, **flags, **NORMALIZED)
    assert_close(o, reference.delta_prefill(q, k, v, total, beta, state))
    assert_close(final, state.mT, TOLERANCE)


@pytest.mark.parametrize(
    ("batch", "lengths", "host_copy", "shape", "v_first"),
    [(2, [65], False, (2, 2), False), (1, [64, 0, 65], True, (1, 3), True), (1, [64, 0, 65], False, (1, 4), False)],
)
def test_intermediate_states(backend, batch, lengths, host_copy, shape, v_first):
    x, _ = inputs("kda", batch, sum(lengths))
    cu_seqlens = boundaries(lengths) if batch == 1 else None
    state = pool(batch * len(lengths))
    with torch.inference_mode():
        *_, h = CHUNK_KDA(
            *x,
            initial_state=state if v_first else state.mT,
            state_v_first=v_first,
            cu_seqlens=cu_seqlens,
            cu_seqlens_cpu=cu_seqlens.cpu() if host_copy else None,
            return_intermediate_states=True,
            **NORMALIZED,
        )
    expected = pool(3 if batch == 1 else 4)
    reference.delta_prefill(*x, state, cu_seqlens=cu_seqlens, chunk_states=expected)
    assert (h.shape[:2], h.dtype) == (shape, torch.bfloat16)
    assert_close(h.flatten(0, 1)[: len(expected)], expected if v_first else expected.mT)


def arguments_of(function):
    x, _ = inputs(RULES[function], 2, 3)
    return named(x) | {"initial_state": pool(2).mT}


def first_row(x):
    return x[:1]


PACKED = dict.fromkeys(("q", "k", "v", "g", "beta"), first_row)
RAW = {"use_gate_in_kernel": True}


@every_function
@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (ValueError, "The batch size is expected to be 1 rather than 2", {"cu_seqlens": boundaries([3, 3])}),
        (ValueError, "The number of initial states", PACKED | {"cu_seqlens": boundaries([1, 1, 1])}),
        (ValueError, "The number of initial states", {"initial_state": first_row}),
        (ValueError, "allow_neg_eigval needs", {"allow_neg_eigval": True}),
        (ValueError, "both state_v_first and", {"state_v_first": True, "transpose_state_layout": True}),
        (ValueError, "pass initial_state.mT", {"state_v_first": True}),
        (ValueError, f"q has shape {[3, H, K]}", {"q": lambda q: q[0]}),
        (ValueError, "v has dtype float16", {"v": torch.Tensor.half}),
        (ValueError, "forward-only", {"initial_state": lambda state: state.requires_grad_()}),
        (NotImplementedError, "ssm_state_indices", {"ssm_state_indices": boundaries([1])}),
        (NotImplementedError, "cp_context", {"cp_context": object()}),
    ],
    ids=phrase_id,
)
def test_shared_checks(function, kind, phrase, changes):
    raises(kind, phrase, function, changed(arguments_of(function), changes))


@pytest.mark.parametrize(
    ("function", "kind", "phrase", "changes"),
    [
        (RECURRENT_GDN, ValueError, "needs A_log", RAW),
        (RECURRENT_GDN, ValueError, "needs g", RAW | {"A_log": uniform(HV), "g": None}),
        (RECURRENT_GDN, ValueError, "one decay per head", {"g": uniform(2, 3, HV, K)}),
        (RECURRENT_GDN, ValueError, "with tokens = 3 as in g", {"gk": uniform(2, 1, HV, K)}),
        (RECURRENT_GDN, ValueError, f"gv has shape {[2, 3, HV, K]}", {"gv": uniform(2, 3, HV, K)}),
        (
            RECURRENT_GDN,
            ValueError,
            f"beta has shape {[2, 3, H]}",
            {"gv": uniform(2, 3, HV, V), "beta": uniform(2, 3, H)},
        ),
        (RECURRENT_KDA, ValueError, f"beta has shape {[2, 3, HV, K]}", {"beta": uniform(2, 3, HV, K)}),
        (RECURRENT_KDA, NotImplementedError, "gv", {"gv": uniform(2, 3, HV, V)}),
        (RECURRENT_KDA, ValueError, "needs A_log or lower_bound", RAW),
        (RECURRENT_KDA, ValueError, "one per key channel", {"g": uniform(2, 3, HV)}),
        (CHUNK_GDN, ValueError, "same number of heads", {"k": randn(2, 3, HV, K)}),
        (CHUNK_GDN, ValueError, "divisible", dict.fromkeys("qk", randn(2, 3, HV + 1, K))),
        (CHUNK_GDN, ValueError, "chunk_size", {"chunk_size": 128}),
        (CHUNK_GDN, ValueError, "one decay per head", {"g": uniform(2, 3, HV, K)}),
        (CHUNK_GDN, ValueError, "only recurrent functions", {"beta": uniform(2, 3, HV, V)}),
        (CHUNK_GDN, AssertionError, "needs A_log", RAW),
        (CHUNK_GDN, DeprecationWarning, "head_first", {"head_first": False}),
        (CHUNK_GDN, NotImplementedError, "lower_bound", {"lower_bound": -5.0}),
        (CHUNK_KDA, ValueError, "chunk_size", {"chunk_size": 16}),
        (CHUNK_KDA, ValueError, "needs A_log or lower_bound", RAW),
        (CHUNK_KDA, ValueError, "[-5, 0), got None", RAW | {"A_log": uniform(HV), "safe_gate": True}),
        (CHUNK_KDA, ValueError, "[-5, 0), got -6", RAW | {"lower_bound": -6, "safe_gate": True}),
        (CHUNK_KDA, AssertionError, "float32", {"initial_state": torch.Tensor.bfloat16}),
        (CHUNK_KDA, AssertionError, "same shape", {"k": randn(2, 3, HV, K)}),
        (CHUNK_KDA, AssertionError, "same shape", {"k": lambda k: k[0]}),
        (CHUNK_KDA, AssertionError, "above 256", named(inputs("kda", 2, 3, heads=Heads(H, HV, 264, V))[0])),
        (CHUNK_KDA, AssertionError, "divisible", dict.fromkeys("qk", randn(2, 3, HV + 1, K))),
        (CHUNK_KDA, AssertionError, "g must have shape", {"g": uniform(2, 3, HV)}),
        (CHUNK_KDA, AssertionError, "beta must have shape", {"beta": uniform(2, 3, H)}),
        (CHUNK_KDA, AssertionError, "inference mode", {"return_intermediate_states": True}),
        (CHUNK_KDA, NotImplementedError, "chunk_size=32", {"return_intermediate_states": True, "chunk_size": 32}),
        (CHUNK_KDA, NotImplementedError, "head_first", {"head_first": True}),
        (CHUNK_KDA, NotImplementedError, "track_state", {"track_state": pool(2)}),
        (CHUNK_KDA, NotImplementedError, "output_intermediate_states", {"output_intermediate_states": True}),
    ],
    ids=phrase_id,
)
def test_own_checks(function, kind, phrase, changes):
    raises(kind, phrase, function, changed(arguments_of(function), changes))


def test_intermediate_states_exclude_disable_recompute():
    flags = {"return_intermediate_states": True, "disable_recompute": True}
    with torch.inference_mode():
        raises(AssertionError, "disable_recompute", CHUNK_KDA, arguments_of(CHUNK_KDA) | flags)
