"""Each bad call raises an InputError that names the function, the argument and the fix, before it writes anything."""

import re

import pytest
import torch

import plait
from tests.delta import cases, draft_cases
from tests.support import ints, randn

# In all of these there are 2 requests, 4 slots, 2 key heads of 24 and 4 value heads of 40.
HEADS = cases.Heads(2, 4, 24, 40)


def speculation():
    """The requests have 5 and 3 drafts, and slots 2 and 1."""
    case = draft_cases.verify_case("kda bounded", draft_cases.TREES[:2], heads=HEADS)
    return draft_cases.pack(draft_cases.with_everything(case, cursors=[1, 3]), [5, 3])


def after_verify(op):
    return lambda: draft_cases.for_op(op, draft_cases.commit_case(speculation(), [4, 2]))


GOOD = {
    "delta_prefill": lambda: cases.with_outputs(cases.prefill_case("kda bounded", [70, 5], heads=HEADS), [1, -1]),
    "delta_decode": lambda: cases.with_ring(cases.fused(cases.decode_case("gdn softplus", 2, heads=HEADS)), 4, [1, 3]),
    "delta_verify": speculation,
    "delta_commit": after_verify(plait.delta_commit),
    "replay_advance": after_verify(plait.replay_advance),
    "replay_flush": after_verify(plait.replay_flush),
    "replay_reset": after_verify(plait.replay_reset),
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


def with_room(change):
    """Passes `drafts`, and then applies `change`."""

    def both(case):
        room = {"drafts": draft_cases.room_for(case)}
        return room | change(case | room)

    return both


def cursors_by_request(values):
    return alter("ring", lambda ring: ring._replace(cursor=ints(values), per_request=True))


def parent(draft, value):
    return alter("parents", lambda old: old.index_put((ints([1]), ints([draft])), ints([value])))


def chain_of_17(case):
    tokens = cases.tokens("kda bounded", 2, 17, heads=HEADS)
    return tokens | dict.fromkeys(("cu_seqlens", "parents", "snapshots", "conv_snapshots", "norm"))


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
    (alter("ring.d", lambda d: d[:3]), "ring.d has shape ... slots = 4 as in state"),
    (lambda case: {"out": case["norm"].z}, "out is written, but overlaps norm_z"),
    (alter("conv.state", lambda x: x[:1].expand_as(x)), "conv_state is written, but is an expanded view"),
]
RING = [
    (alter("ring", tuple), "ring must be a plait.ReplayRing"),
    (
        alter("ring", lambda ring: cases.map_tensors(lambda x: x[:, :, :0] if x.dim() > 1 else x, ring)),
        "ring.d has L = 0",
    ),
    (alter("ring.k", lambda k: k[:, :, :3]), "ring.k has shape ... L = 4 as in ring.d"),
    (alter("ring.g", torch.Tensor.bfloat16), "ring.g has dtype bfloat16, but must be float32"),
    (alter("ring.g", lambda g: g[..., None]), "ring.g has shape ... ends in key_dim exactly when g does"),
    (
        indices("ring.cursor", [0, 0]),
        "ring.cursor has shape [2] ... each slot, or for each request if ring.per_request",
    ),
    (cursors_by_request([0] * 4), "ring.cursor has shape [4] ... requests = 2"),
]
FLAGS = [(indices("ring.flush", [0] * 4), "ring.flush has shape [4] ... each request, not each slot")]
CURSORS = [
    (indices("ring.cursor", [9, 0, 4, 9]), "ring.cursor[2] is 4, but a ring of 4 needs 0 to 3 ... replay_reset"),
    (indices("ring.cursor", [9, -1, 0, 9]), "ring.cursor[1] is -1"),
    (cursors_by_request([4, 0]), "ring.cursor[0] is 4"),
]
LAYER = [
    (alter("conv", tuple), "conv must be a plait.Conv"),
    (alter("conv.weight", lambda x: x[:, None]), "conv.weight has shape [256, 1, 4] ... weight.squeeze(1)"),
    (
        alter("conv.weight", lambda x: x.T),
        "conv.weight has shape [4, 256] ... channels = 256 as in q, k and v together",
    ),
    (alter("conv.weight", lambda x: x.split([48, 160, 48])), "conv.weight[1] has shape [160, 4] ... k_channels = 48"),
    (alter("conv.weight", lambda x: x.chunk(2)), "conv.weight must be a tensor, got tuple"),
    (alter("conv.weight", lambda x: x[:, :0]), "conv.weight has width = 0"),
    (alter("conv.state", lambda x: x.mT), "conv.state has shape [4, 3, 256] ... conv.state.transpose(-1, -2)"),
    (alter("conv.state", lambda x: x[:3]), "conv.state has shape [3, 256, 3] ... slots = 4 as in state"),
    (alter("conv.state", lambda x: x[..., :2]), "conv.state holds 2 inputs, but a width of 4 needs 3"),
    (alter("conv.bias", lambda x: x[:48]), "conv.bias has shape [48] ... channels = 256"),
    (alter("conv.activation", lambda old: "swish"), "conv.activation is 'swish' ... swish is called 'silu'"),
    (alter("norm", tuple), "norm must be a plait.Norm"),
    (alter("norm.z", lambda z: z.flatten(1)), "norm.z has shape ... z.view(v.shape)"),
    (alter("norm.weight", lambda x: x.repeat(4)), "norm.weight has shape [160] ... all heads share it"),
    (alter("norm.eps", lambda old: -1.0), "norm.eps is -1.0, but must not be negative"),
    (alter("norm.activation", lambda old: None), "norm.activation is None, but must be 'silu' or 'sigmoid'"),
]
VERIFY = [
    (put(cu_seqlens=None), "q has shape [8, 2, 24] ... pass cu_seqlens with packed drafts"),
    (indices("cu_seqlens", [0, 5, 9]), "cu_seqlens[2] is 9, but there are 8 tokens"),
    (indices("cu_seqlens", [0, 2, 8]), "request 1 has 6 drafts, but there is room for 5"),
    (chain_of_17, "each request has room for 17 drafts, above 16 ... update_state=False"),
    (indices("slots", [0, 4]), "slots[1] is 4, but state has 4 slots"),
    (alter("parents", lambda x: x[0]), "parents has shape [5] ... expand a tree that all requests share"),
    (alter("parents", torch.Tensor.float), "parents has dtype float32"),
    (parent(2, 2), "parents[1, 2] is 2, but must be from -1 to 1 ... put each after its parent"),
    (parent(1, -2), "parents[1, 1] is -2, but must be from -1 to 0"),
    (alter("snapshots", lambda x: x[:, :4]), "snapshots has shape ... drafts = 5 as in parents"),
    (alter("snapshots", lambda x: x[:1].expand_as(x)), "snapshots is written, but is an expanded view"),
    (put(snapshots=None), "conv_snapshots is given without both conv and snapshots"),
    (put(conv=None), "conv_snapshots is given without both conv and snapshots"),
    (alter("conv_snapshots", lambda x: x.mT), "conv_snapshots has shape ... channels = 256"),
    (lambda case: {"out": case["v"]}, "out is written, but overlaps v"),
    (with_room(alter("drafts", tuple)), "drafts must be a plait.Drafts, got tuple: pass what delta_verify returned"),
    (with_room(alter("drafts", lambda x: cases.map_tensors(lambda x: x[:1], x))), "drafts has room for 1 requests"),
    (with_room(alter("drafts.d", lambda d: d[:, :, :4])), "drafts.d has shape ... drafts = 5 as in parents"),
    (with_room(alter("drafts.x", lambda x: None)), "conv is given, but drafts has no room for its inputs"),
    (with_room(alter("drafts.x", torch.Tensor.float)), "drafts.x has dtype float32, but must be bfloat16"),
]
ACCEPTED = [
    (alter("drafts", tuple), "drafts must be a plait.Drafts"),
    (alter("drafts.d", torch.Tensor.bfloat16), "drafts.d has dtype bfloat16, but must be float32"),
    (alter("drafts.d", lambda d: d[:, :3]), "drafts.d has 3 heads, which is not a multiple of the 2 of drafts.k"),
    (alter("drafts.paths", torch.Tensor.long), "drafts.paths has dtype int64, but must be int32"),
    (indices("last", [0, 0, 0]), "last has shape [3] ... requests = 2"),
    (indices("last", [5, 0]), "last[0] is 5, but must be from -1 to 4 ... not a count"),
    (indices("last", [0, -2]), "last[1] is -2, but must be from -1 to 4"),
    (indices("last", [0, 3]), "last[1] is 3, but delta_verify ran no such draft"),
]
COMMIT = [
    (put(conv_state=None), "the drafts were verified with conv, but conv_state is not given"),
    (alter("drafts.x", lambda x: None), "conv_state is given, but the drafts were verified without conv"),
    (alter("conv_state", lambda x: x.mT), "conv_state has shape [4, 3, 256] ... conv_state.transpose(-1, -2)"),
    (alter("state", lambda state: state.mT), "state has shape [4, 4, 24, 40] ... pass state.transpose(-1, -2)"),
]
ADVANCE = [
    (put(last=None), "only one of drafts and last is given"),
    (put(drafts=None), "only one of drafts and last is given"),
    (indices("slots", [1, 4]), "slots[1] is 4, but ring has 4 slots"),
    (indices("slots", [1, 1]), "slots[0] and slots[1] are both 1"),
]
FLUSH = [
    (put(slots=None), "slots must be a tensor"),
    (alter("state", lambda state: state[:3]), "state has shape ... slots = 4 as in ring.d"),
    (indices("slots", [1, 4]), "slots[1] is 4, but state has 4 slots"),
    (indices("slots", [1, 1]), "slots[0] and slots[1] are both 1"),
]
RESET = [
    (indices("slots", [1, 4]), "slots[1] is 4, but ring has 4 slots"),
    (alter("ring.cursor", lambda x: x[:1].expand_as(x)), "ring_cursor is written, but is an expanded view"),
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
    "delta_decode": RECURRENCE + SLOTS + DECODE + RING + FLAGS + CURSORS + LAYER,
    "delta_verify": RECURRENCE + VERIFY + RING + CURSORS + LAYER,
    "delta_commit": SLOTS + ACCEPTED + COMMIT + RING + FLAGS + CURSORS,
    "replay_advance": ACCEPTED + ADVANCE + RING + FLAGS + CURSORS,
    "replay_flush": FLUSH + RING + CURSORS,
    "replay_reset": RESET + RING,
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
