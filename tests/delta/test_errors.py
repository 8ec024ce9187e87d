"""Each bad call raises an InputError that names the function, the argument and the fix, before it writes anything."""

import re

import pytest
import torch

import plait
from tests.delta import cases
from tests.support import ints, randn

# In all of these there are 2 requests, 4 slots, 2 key heads of 24 and 4 value heads of 40.
HEADS = cases.Heads(2, 4, 24, 40)
GOOD = {
    "delta_prefill": lambda: cases.with_outputs(cases.prefill_case("kda bounded", [70, 5], heads=HEADS), [1, -1]),
    "delta_decode": lambda: cases.with_ring(cases.decode_case("gdn softplus", 2, heads=HEADS), 4, [1, 3]),
    "causal_conv": lambda: cases.conv_case([70, 5]),
    "gated_norm": lambda: cases.norm_case(5, 4, 40),
}


def put(**values):
    return lambda case: values


def alter(names, function):
    """Applies `function` to each named argument, or to a field such as "ring.g"."""

    def change(case):
        changes = {}
        for name, _, field in (name.partition(".") for name in names.split()):
            old = case[name]
            changes[name] = old._replace(**{field: function(getattr(old, field))}) if field else function(old)
        return changes

    return change


def indices(name, values):
    return alter(name, lambda old: ints(values))


def without_boundaries(case):
    return alter("q k v g beta", lambda x: x.expand(2, *x.shape))(case) | {"cu_seqlens": None}


def snapshot_of_an_empty_request(case):
    return indices("snapshot.chunk", [0, -1])(case) | {"cu_seqlens": ints([0, 0, 75]), "slots": ints([4, 0])}


# In a message, " ... " stands for any text.
RECURRENCE = [
    (put(q=None), "q must be a tensor, got NoneType"),
    (alter("q", torch.Tensor.double), "q has dtype float64, but must be bfloat16 or"),
    (alter("k", torch.Tensor.half), "k has dtype float16, but must be bfloat16"),
    (alter("v", torch.Tensor.float), "v has dtype float32, but must be bfloat16"),
    (alter("k", lambda k: k[..., :16]), "k has shape ... key_dim = 24 as in q"),
    (alter("v", lambda v: v[:1]), "v has shape [1, 4, 40] ... as in q"),
    (alter("v", lambda v: v[:, :3]), "v has 3 heads, which is not a multiple of the 2 heads of q and k"),
    (alter("q k", lambda x: x[:, :0]), "q has key_heads = 0"),
    (alter("v", lambda v: v[..., :0]), "v has value_dim = 0"),
    (alter("g", lambda g: randn(len(g), 96)), "g has shape ... unflatten a flat projection"),
    (alter("beta", lambda beta: beta[:, :2]), "beta has shape ... value_heads = 4 as in v"),
    (alter("beta", lambda beta: beta.clone().requires_grad_()), "beta needs a gradient ... torch.inference_mode()"),
    (lambda case: {"out": case["v"].float()}, "out has dtype float32, but must be bfloat16"),
    (lambda case: {"out": case["q"].clone()}, "out has shape ... value_heads = 4 as in v"),
    (lambda case: {"out": case["v"][:1].clone().expand_as(case["v"])}, "out is written, but is an expanded view"),
    (alter("state", lambda state: state.mT), "state has shape [4, 4, 24, 40] ... pass state.transpose(-1, -2)"),
    (alter("state", lambda state: state[0]), "state has shape [4, 40, 24], but must be [slots, value_heads,"),
    (alter("gate", tuple), "gate must be a plait.Gate, got tuple: pass gate=plait.Gate("),
    (alter("gate.A_log", lambda x: x.view(1, 1, 4, 1)), "gate.A_log has shape [1, 1, 4, 1] ... A_log.flatten()"),
    (alter("gate.dt_bias", lambda x: x[:3]), "gate.dt_bias has shape ... value_heads = 4"),
    (alter("gate.lower_bound", lambda old: 5.0), "gate.lower_bound is 5.0, but must be negative"),
    (alter("gate.lower_bound", lambda old: 0), "gate.lower_bound is 0.0, but must be negative"),
    (alter("gate.lower_bound", lambda old: -torch.inf), "gate.lower_bound is -inf, but must be finite"),
    (put(beta_gate=True), "beta_gate is True, but must be None or 'sigmoid' or 'double_sigmoid'"),
    (put(scale=torch.tensor(0.1)), "scale must be a number, got Tensor: pass float(scale)"),
    (put(scale=torch.nan), "scale is nan, but must be finite"),
]
SLOTS = [
    (alter("slots", torch.Tensor.float), "slots has dtype float32, but must be int32 or int64"),
    (indices("slots", [0, 1, 2]), "slots has shape [3] ... requests = 2"),
    (alter("state", lambda state: state.to("meta")), "state is on meta ... move state to"),
    (alter("state", lambda state: state[:1].expand_as(state)), "state is written, but is an expanded view"),
    (lambda case: {"state": case["state"][:1], "slots": None}, "state has 1 slots ... each of the 2 requests"),
    (put(pad_slot=None), "pad_slot must be an integer, got NoneType"),
    (indices("slots", [0, 4]), "slots[1] is 4, but state has 4 slots"),
    (indices("slots", [0, 0]), "slots[0] and slots[1] are both 0 ... pad_slot=0"),
]
RAGGED = [
    (put(state=None), "slots is given, but state is not"),
    (put(state=None, slots=None), "has_state is given, but state is not"),
    (alter("has_state", torch.Tensor.float), "has_state has dtype float32"),
    (put(cu_seqlens=[0, 70, 75]), "cu_seqlens must be a tensor, got list"),
    (indices("cu_seqlens", []), "cu_seqlens is empty"),
    (indices("cu_seqlens", [0, 70, 76]), "cu_seqlens[2] is 76, but there are 75 tokens"),
    (indices("cu_seqlens", [0, 70, 5]), "cu_seqlens falls from 70 to 5"),
    (indices("cu_seqlens", [1, 70, 75]), "cu_seqlens starts with 1"),
]
PREFILL = [
    (put(cu_seqlens=None), "q has shape [75, 2, 24] ... pass cu_seqlens with packed tokens"),
    (alter("q k v g beta", lambda x: x.expand(2, *x.shape)), "q has a batch of 2 ... q.flatten(0, 1)"),
    (alter("gate.dt_bias", lambda x: x[:, 0]), "gate.dt_bias has shape [4] ... value_heads*key_dim = 96"),
    (alter("chunk_states", lambda x: x.mT), "chunk_states has shape ... pass chunk_states.transpose(-1, -2)"),
    (alter("chunk_states", lambda x: x[:2]), "chunk_states has 2 rows, but the requests have 3 chunks"),
    (without_boundaries, "chunk_states has 3 rows, but the requests have 4 chunks"),
    (alter("snapshot", tuple), "snapshot must be a plait.Snapshot"),
    (alter("snapshot.states", lambda x: x[:1]), "snapshot.states has shape ... requests = 2"),
    (indices("snapshot.chunk", [0]), "snapshot.chunk has shape [1] ... requests = 2"),
    (indices("snapshot.chunk", [2, -1]), "snapshot.chunk[0] is 2, which needs 128 tokens, but the request has 70"),
    (lambda case: {"chunk_states": case["state"]}, " ... is written, but overlaps"),
    (lambda case: {"slots": ints([0, 4]), "update_state": False}, "slots[1] is 4"),
    (snapshot_of_an_empty_request, "slots[0] is 4"),
]
DECODE = [
    (alter("q", lambda q: q[:, None]), "q has shape [2, 1, 2, 24] ... drop a token axis"),
    (put(state=None), "state must be a tensor"),
    (alter("ring", tuple), "ring must be a plait.ReplayRing"),
    (alter("ring.d", lambda d: d[:3]), "ring.d has shape ... slots = 4 as in state"),
    (alter("ring.d", lambda d: d[:, :, :0]), "ring.d has L = 0"),
    (alter("ring.k", lambda k: k[:, :, :3]), "ring.k has shape ... L = 4 as in ring.d"),
    (alter("ring.g", torch.Tensor.bfloat16), "ring.g has dtype bfloat16, but must be float32"),
    (alter("ring.g", lambda g: g[..., None]), "ring.g has shape ... ends in key_dim exactly when g does"),
    (indices("ring.cursor", [0] * 4), "ring.cursor has shape [4] ... each request, not each slot"),
    (indices("ring.flush", [0] * 4), "ring.flush has shape [4] ... each request, not each slot"),
    (indices("ring.cursor", [0, 4]), "ring.cursor[1] is 4, but a ring of 4 needs 0 to 3"),
    (indices("ring.cursor", [-1, 0]), "ring.cursor[0] is -1"),
]
CONV = [
    (alter("x", lambda x: x[0]), "x has shape [40], but must be [batch, tokens, channels]"),
    (alter("x", lambda x: x.expand(2, -1, -1)), "x has a batch of 2 ... x.flatten(0, 1)"),
    (alter("x", lambda x: x.T), "weight has shape [40, 4] ... x.transpose(-1, -2)"),
    (alter("weight", lambda weight: weight[:, None]), "weight has shape [40, 1, 4] ... weight.squeeze(1)"),
    (alter("weight", lambda weight: weight[:, :0]), "weight has width = 0"),
    (alter("bias", lambda bias: bias[:4]), "bias has shape [4] ... channels = 40"),
    (alter("state", lambda state: state.mT), "state has shape [4, 3, 40] ... state.transpose(-1, -2)"),
    (alter("state", lambda state: state[..., :2]), "state holds 2 inputs, but a width of 4 needs 3"),
    (put(activation="swish"), "activation is 'swish', but must be 'silu' or None: swish is called 'silu'"),
]
NORM = [
    (alter("x", lambda x: x[0, 0]), "x has shape [40], but must have two to four axes"),
    (alter("x", lambda x: x[..., :0]), "x has dim = 0"),
    (alter("z", lambda z: z.flatten(1)), "z has shape [5, 160] ... z.view(x.shape)"),
    (alter("x z", lambda x: x.flatten(1)), "weight has shape [40] ... the norm is per head"),
    (lambda case: {"out": case["x"].float()}, "out has dtype float32"),
    (lambda case: {"out": case["z"]}, "out is written, but overlaps z"),
    (put(activation=None), "activation is None, but must be 'silu' or 'sigmoid'"),
    (put(eps=-1e-6), "eps is -1e-06, but must not be negative"),
]
BAD = {
    "delta_prefill": RECURRENCE + SLOTS + RAGGED + PREFILL,
    "delta_decode": RECURRENCE + SLOTS + DECODE,
    "causal_conv": SLOTS + RAGGED + CONV,
    "gated_norm": NORM,
}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [pytest.param(name, change, message, id=f"{name}: {message}") for name in BAD for change, message in BAD[name]],
)
def test_bad_call(name, change, message, backend, monkeypatch):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    case = GOOD[name]()
    before = cases.cloned(case)
    pattern = ".*".join(re.escape(part) for part in f"{name}: {message}".split(" ... "))
    with pytest.raises(plait.InputError, match=f"^{pattern}"):
        getattr(plait, name)(**case | change(case))
    cases.assert_unchanged(case, before)


def test_square_states_get_no_hint_to_transpose():
    case = cases.decode_case("gdn", 1, heads=cases.SQUARE)
    with pytest.raises(plait.InputError, match=r"value_heads = 2 as in v$"):
        plait.delta_decode(**case | {"state": case["state"][:, :1]})
