"""Faults that a translation could add to a correct op: lost tokens, lost states, and gates read another way."""

import math

import pytest
import torch

from plait import reference
from plait.compat import fla, sglang
from tests.compat.cases import HV, TOLERANCE, K, inputs
from tests.delta.cases import pool, uniform
from tests.softmax.cases import dense, packed
from tests.support import assert_close, boundaries, ints

NEW_STATE = {"output_final_state": True}
FLA = {"state_v_first": True} | NEW_STATE
# Each function's rule, and the keywords that make it read and return states as the native op does.
SEQUENCE_FUNCTIONS = {
    fla.fused_recurrent_gated_delta_rule: ("gdn", FLA),
    fla.chunk_gated_delta_rule: ("gdn", FLA),
    fla.fused_recurrent_kda: ("kda", FLA),
    fla.chunk_kda: ("kda", FLA),
    sglang.fused_recurrent_gated_delta_rule: ("gdn", NEW_STATE),
    sglang.fused_recurrent_kda: ("kda", {}),
    sglang.chunk_gated_delta_rule: ("gdn", {}),
    sglang.chunk_kda: ("kda", {}),
}
every_function = pytest.mark.parametrize(
    "function", SEQUENCE_FUNCTIONS, ids=lambda function: f"{function.__module__.split('.')[2]}.{function.__name__}"
)


def tokens_for(function, *axes):
    return inputs(SEQUENCE_FUNCTIONS[function][0], *axes)[0]


def run(function, x, state, **options):
    """Returns o and the final state, wherever `function` puts them."""
    q, k, v, g, beta = x
    layout, state = SEQUENCE_FUNCTIONS[function][1], state.clone()
    result = function(q, k, v, g, beta=beta, initial_state=state, use_qk_l2norm_in_kernel=True, **layout, **options)
    if torch.is_tensor(result):
        return result, state
    return result[0], result[1] if layout else state


@every_function
@pytest.mark.parametrize(("lengths", "rows"), [([5, 0], 5), ([0], 0), ([], 0), ([5], 8)], ids=str)
def test_empty_sequences_and_spare_rows(function, lengths, rows):
    x, state, cu_seqlens = tokens_for(function, 1, rows), pool(len(lengths)), boundaries(lengths)
    for tensor in x:
        tensor[:, 5:] = math.nan
    o, final = run(function, x, state, cu_seqlens=cu_seqlens)
    assert_close(o, reference.delta_prefill(*x, state, cu_seqlens=cu_seqlens))
    assert not o[:, 5:].any()
    for row, length in enumerate(lengths):
        assert_close(final[row], state[row], TOLERANCE if length else 0)


@every_function
@pytest.mark.parametrize("axes", [(0, 1), (2, 0)], ids=str)
def test_empty_dense_batch(function, axes):
    x, state = tokens_for(function, *axes), pool(axes[0])
    o, final = run(function, x, state)
    assert o.shape == x[2].shape
    assert torch.equal(final, state)


@every_function
def test_g_is_a_natural_log(function):
    (q, k, v, g, beta), state = tokens_for(function, 1, 1), pool(1)
    _, final = run(function, (q, 0 * k, v, g.fill_(-0.5), beta), state)
    assert_close(final, state * math.exp(-0.5))


def test_sglang_prefill_takes_the_bound_times_a_sigmoid():
    (q, k, v, g, beta), state = tokens_for(sglang.chunk_kda, 1, 1), pool(1)
    gate = {"A_log": 0 * uniform(HV), "dt_bias": 0 * uniform(HV * K), "lower_bound": -5.0}
    _, final = run(sglang.chunk_kda, (q, 0 * k, v, 0 * g, beta), state, **gate)
    assert_close(final, state * math.exp(-2.5))


@pytest.mark.parametrize("function", [*list(SEQUENCE_FUNCTIONS)[:4], sglang.chunk_kda])
def test_a_raw_bf16_beta_is_not_rounded(function):
    q, k, v, g, beta = tokens_for(function, 1, 1)
    k.zero_()[..., 0] = 1
    flag = "beta_is_raw" if function is sglang.chunk_kda else "use_beta_sigmoid_in_kernel"
    _, final = run(function, (q, k, v, g, beta.bfloat16().fill_(0.5)), 0 * pool(1), **{flag: True})
    # The state's first column is beta * v. A fit over all of v averages out the rounding of single products.
    v = v[0].float()
    assert (final[..., 0] * v).sum().item() / v.square().sum().item() == pytest.approx(0.622459, abs=5e-4)


@pytest.mark.parametrize("dirt", [math.nan, math.inf])
def test_unpaged_cache_rows_past_the_length_may_hold_anything(dirt):
    (q, k, v), lengths = dense(2, 1, 128).values(), ints([32, 48])
    expected = reference.attention(q, k, v, seqused_k=lengths)
    for x in (k, v):
        x[0, 32:] = x[1, 48:] = dirt
    assert_close(sglang.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths), expected)


@pytest.mark.parametrize(("lengths", "rows"), [([5, 0], 5), ([0], 0), ([5], 8)], ids=str)
def test_varlen_attention_with_empty_sequences_and_spare_rows(lengths, rows):
    case = packed([rows], [rows]) | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries(lengths))
    out = sglang.flash_attn_varlen_func(**case, out=torch.full_like(case["q"], math.nan))
    assert_close(out, reference.attention(**case))
    assert not out[5:].any()
