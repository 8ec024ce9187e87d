"""Inputs for the FlashAttention drop-ins, and what `flash_attn_with_kvcache` must do with them."""

import torch

from plait import reference
from plait.reference.rotary import rotate
from tests.compat.cases import TOLERANCE
from tests.softmax.cases import KV_HEADS, cache, dense
from tests.softmax.rotary_cases import tables
from tests.support import DEVICE, assert_close, ints

E4M3 = torch.float8_e4m3fn


def assert_both_close(actual, expected):
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], TOLERANCE)
    assert actual[1].dtype == torch.float32


def descales(names):
    """For two requests."""
    return {f"{name}_descale": 0.5 + torch.rand(2, KV_HEADS).to(DEVICE) for name in names}


def rotary_tables():
    return dict(zip(("rotary_cos", "rotary_sin"), tables(), strict=True))


def rotary_step(stored=(15, 4)):
    """Three new tokens for each of two requests, with half of each head to rotate."""
    return dense(2, 3, 3) | cache(stored, room=3) | rotary_tables()


def descaled(q, q_descale, cu_seqlens=None):
    if q_descale is None:
        return q.double()
    factors = q_descale.double().repeat_interleave(q.shape[-2] // q_descale.shape[1], 1)[..., None]
    return q.double() * (factors[:, None] if cu_seqlens is None else factors.repeat_interleave(cu_seqlens.diff(), 0))


def _rows(arguments):
    """The page table that the call amounts to."""
    table = arguments.get("page_table", arguments.get("block_table"))
    table = ints(range(len(arguments["k_cache"])))[:, None] if table is None else table
    return table[arguments["cache_batch_idx"]] if "cache_batch_idx" in arguments else table


def _rotated(arguments, x, cu_seqlens, advances):
    if "rotary_cos" not in arguments:
        return x.double()
    turns = (
        arguments["rotary_cos"],
        arguments["rotary_sin"],
        arguments.get("rotary_seqlens", arguments["cache_seqlens"]),
    )
    interleaved = arguments.get("rotary_interleaved", True)
    return rotate(x, *turns, interleaved=interleaved, advances=advances, cu_seqlens=cu_seqlens)


def _expected_caches(arguments):
    """In float64 and in the caches' own units: not yet rounded."""
    caches, cu_seqlens = (
        [arguments[name].double() for name in ("k_cache", "v_cache")],
        arguments.get("cu_seqlens_k_new"),
    )
    new = [_rotated(arguments, arguments["k"], cu_seqlens, True), arguments["v"].double()]
    for index, name in enumerate("kv"):
        if f"{name}_descale" in arguments and arguments[name].dtype != E4M3:
            new[index] = descaled(new[index], 1 / arguments[f"{name}_descale"].double(), cu_seqlens)
    reference.append_kv(*new, *caches, _rows(arguments), arguments["cache_seqlens"], cu_seqlens=cu_seqlens)
    return caches


def check_kvcache(function, arguments):
    """For a call that appends: its writes, that it makes no others, and its result on the cache that it leaves."""
    before = {name: x.double() for name, x in arguments.items() if torch.is_tensor(x)}
    exact = dict(zip(("k_cache", "v_cache"), _expected_caches(arguments), strict=True))
    result = function(**arguments, return_softmax_lse=True)

    for name, old in before.items():
        old, actual, wanted = (x.double().nan_to_num(1e9) for x in (old, arguments[name], exact.get(name, old)))
        written = (wanted != old).any(-1) if name in exact else torch.zeros_like(old, dtype=torch.bool)
        assert torch.equal(actual[~written], old[~written]), f"{name} was written where it should not be"
        if name in exact:  # rotated keys are rounded to 16 bits before they are to FP8, which can flip a near tie
            rounding = (wanted.to(arguments[name].dtype).double() - wanted)[written].norm()
            assert (actual - wanted)[written].norm() <= 1.02 * rounding

    get = arguments.get
    window = tuple(None if side < 0 else side for side in get("window_size", (-1, -1)))
    mask = {"causal": get("causal", False), "window": window, "chunk": get("attention_chunk")}
    advances = mask != {"causal": False, "window": (None, None), "chunk": None}
    q = descaled(_rotated(arguments, get("q"), get("cu_seqlens_q"), advances), get("q_descale"), get("cu_seqlens_q"))
    added = get("k").shape[1] if get("cu_seqlens_k_new") is None else get("cu_seqlens_k_new").diff()
    cached = get("k_cache"), get("v_cache"), _rows(arguments), get("cache_seqlens") + added
    options = {"cu_seqlens_q": get("cu_seqlens_q"), "first_key": get("cache_leftpad"), "qv": get("qv")}
    options |= {"k_scale": get("k_descale"), "v_scale": get("v_descale")}
    assert_both_close(result, reference.paged_attention(q, *cached, **mask, **options, return_lse=True))
    return result
