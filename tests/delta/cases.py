"""Builds the arguments of the delta-rule ops, and runs an op beside its reference."""

from typing import NamedTuple

import torch
from hypothesis import strategies
from torch import Tensor

import plait
from plait import reference
from tests.support import DEVICE, TOLERANCE, assert_close, boundaries, ints, randn

NAN = float("nan")


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


# Each size costs a compilation on a GPU, so most tests share one. It is odd and not square, to expose mix-ups.
SMALL = Heads(1, 2, 24, 40)
GROUPED = Heads(2, 6, 24, 40)
SQUARE = Heads(1, 2, 128, 128)
WIDE = Heads(1, 2, 64, 128)
MODEL_SIZES = [SQUARE, WIDE, Heads(1, 1, 96, 192), Heads(1, 1, 256, 256)]
USUAL = SMALL  # what a case gets unless it names its heads. While a test runs on `hopper`, it is SQUARE

FINAL = ["gdn", "kda"]  # g and beta are final values
RAW = ["gdn softplus", "kda softplus", "kda bounded"]  # both are raw projections


def size_id(heads):
    return f"{heads.key_dim}x{heads.value_dim}"


def uniform(*shape):
    return torch.rand(shape).to(DEVICE)


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, NAN, dtype=dtype, device=DEVICE)


def pool(slots, heads=None, dtype=torch.float32):
    heads = heads or USUAL
    return randn(slots, heads.value_heads, heads.value_dim, heads.key_dim, dtype=dtype)


def tokens(rule, *axes, heads=None, dtype=torch.bfloat16):
    """The per-token arguments. Decay is mild, so that an error in an early chunk still shows at the end."""
    heads = heads or USUAL
    gate_axes = (heads.value_heads, heads.key_dim) if rule.startswith("kda") else (heads.value_heads,)
    arguments = {
        "q": randn(*axes, heads.key_heads, heads.key_dim, dtype=dtype),
        "k": randn(*axes, heads.key_heads, heads.key_dim, dtype=dtype),
        "v": randn(*axes, heads.value_heads, heads.value_dim, dtype=dtype),
    }
    if rule in FINAL:
        return arguments | {"g": -0.05 * uniform(*axes, *gate_axes), "beta": uniform(*axes, heads.value_heads)}
    gate = plait.Gate(uniform(heads.value_heads) - 0.3, uniform(*gate_axes) - 5, -5.0 if "bounded" in rule else None)
    raw = {"g": randn(*axes, *gate_axes, dtype=dtype), "beta": randn(*axes, heads.value_heads, dtype=dtype)}
    return arguments | raw | {"gate": gate, "beta_gate": "sigmoid"}


def on_pool(state, requests, slots):
    return {"state": state, "slots": ints(list(range(requests, 0, -1)) if slots is None else slots)}


def packed(lengths, has_state, spare):
    flags = ints([True] * len(lengths) if has_state is None else has_state, torch.bool)
    return sum(lengths) + spare, {"cu_seqlens": boundaries(lengths), "has_state": flags}


def prefill_case(rule, lengths, *, slots=None, has_state=None, spare=0, heads=None, dtype=torch.bfloat16):
    """Packed requests, then `spare` tokens of none. The pool has two slots more than there are requests."""
    total, batch = packed(lengths, has_state, spare)
    pooled = on_pool(pool(len(lengths) + 2, heads), len(lengths), slots)
    return tokens(rule, total, heads=heads, dtype=dtype) | batch | pooled


def decode_case(rule, requests, *, slots=None, heads=None, dtype=torch.bfloat16):
    return tokens(rule, requests, heads=heads, dtype=dtype) | on_pool(pool(requests + 2, heads), requests, slots)


def conv_case(lengths, *, slots=None, has_state=None, spare=0, channels=40, width=4, history=3, dtype=torch.bfloat16):
    total, batch = packed(lengths, has_state, spare)
    pooled = on_pool(randn(len(lengths) + 2, channels, history, dtype=dtype), len(lengths), slots)
    weights = {"weight": randn(channels, width, dtype=dtype), "bias": randn(channels, dtype=dtype)}
    return {"x": randn(total, channels, dtype=dtype)} | weights | batch | pooled


def norm_case(*shape, dtype=torch.bfloat16):
    return {"x": randn(*shape, dtype=dtype), "z": randn(*shape, dtype=dtype), "weight": randn(shape[-1], dtype=dtype)}


def with_outputs(case, snapshots, rows=None):
    """A prefill that also asks for chunk states and snapshots."""
    shape = case["state"].shape[1:]
    rows = (len(case["q"]) + 63 * len(snapshots)) // 64 if rows is None else rows
    snapshot = plait.Snapshot(nans(len(snapshots), *shape), ints(snapshots))
    return case | {"chunk_states": nans(rows, *shape, dtype=case["v"].dtype), "snapshot": snapshot}


def with_ring(case, records, cursors, flush=None, per_request=False):
    """A ring with random live records, NaN everywhere else, and cursors out of range for slots that no request has."""
    slots, value_heads, value_dim, key_dim = case["state"].shape
    key_heads, dtype, channels = case["k"].shape[-2], case["state"].dtype, case["g"].shape[case["beta"].dim() :]
    d, k = (
        nans(slots, value_heads, records, value_dim, dtype=dtype),
        nans(slots, key_heads, records, key_dim, dtype=dtype),
    )
    g = nans(slots, value_heads, records, *channels)
    by_slot = dict(zip(case["slots"].tolist(), cursors, strict=True))
    for slot, cursor in by_slot.items():
        if 0 <= slot < slots and 0 < cursor < records:
            d[slot, :, :cursor] = randn(value_heads, cursor, value_dim)
            k[slot, :, :cursor] = randn(key_heads, cursor, key_dim) * key_dim**-0.5
            g[slot, :, :cursor] = -0.2 * uniform(value_heads, cursor, *channels)
    flush = ints([0] * len(cursors) if flush is None else flush)
    cursor = ints(cursors if per_request else [by_slot.get(slot, 77) for slot in range(slots)])
    return case | {"ring": plait.ReplayRing(d, k, g, cursor, flush, per_request)}


def channel_counts(case):
    """The convolution's channels for q, k and v."""
    return [case[name].shape[-2:].numel() for name in "qkv"]


def with_conv(case, width=4, history=3):
    channels, dtype = sum(channel_counts(case)), case["v"].dtype
    state = randn(len(case["state"]), channels, history, dtype=dtype)
    return case | {"conv": plait.Conv(randn(channels, width, dtype=dtype) / 2, state, randn(channels, dtype=dtype) / 2)}


def with_norm(case, **options):
    v = case["v"]
    norm = plait.Norm(randn(*v.shape, dtype=v.dtype), randn(v.shape[-1], dtype=v.dtype), **options)
    return case | {"norm": norm}


def fused(case):
    return with_norm(with_conv(case))


def three_ops(ops, case):
    """A fused case as a convolution, a prefill and a norm, on `ops`, which is plait or its reference."""
    conv, norm, batch = (
        case["conv"],
        case["norm"],
        {name: case.get(name) for name in ("cu_seqlens", "slots", "has_state")},
    )
    x = torch.cat([case[name].flatten(-2) for name in "qkv"], dim=-1)
    parts = ops.causal_conv(x, conv.weight, conv.bias, conv.state, **batch).split(channel_counts(case), dim=-1)
    inputs = {name: part.unflatten(-1, case[name].shape[-2:]) for name, part in zip("qkv", parts, strict=True)}
    rest = {name: value for name, value in case.items() if name not in ("conv", "norm")}
    out = ops.delta_prefill(**rest | inputs)
    return ops.gated_norm(out, norm.z, norm.weight, eps=norm.eps, activation=norm.activation)


def map_named(function, value, name=""):
    """Applies `function(name, tensor)` to every tensor among the arguments. An option's have names like `ring.g`."""
    if isinstance(value, dict):
        return {key: map_named(function, each, key) for key, each in value.items()}
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", range(len(value)))
        mapped = [map_named(function, each, f"{name}.{field}") for field, each in zip(fields, value, strict=True)]
        return getattr(value, "_make", tuple)(mapped)
    return function(name, value) if isinstance(value, Tensor) else value


def map_tensors(function, value):
    return map_named(lambda name, x: function(x), value)


def cloned(case):
    return map_tensors(torch.clone, case)


def named_tensors(case):
    found = {}
    map_named(found.setdefault, case)
    return found


def replaced(case, tensors):
    """The case with other tensors under some of its names."""
    return map_named(tensors.get, case)


def is_per_request(name):
    """Of a batch that is not packed, and whose cursors go by slot."""
    per_token = ("q", "k", "v", "g", "beta", "norm.z", "parents", "snapshots", "conv_snapshots")
    return name in (*per_token, "slots", "last", "ring.flush") or name.startswith("drafts.")


def is_per_slot(name):
    return name in ("state", "conv.state", "conv_state", "ring.d", "ring.k", "ring.g", "ring.cursor")


def only_requests(case, requests):
    """A copy with these requests of the batch, and all of its pools."""
    return map_named(lambda name, x: x[requests] if is_per_request(name) else x.clone(), case)


def same(a, b):
    """Elementwise equality that counts NaN as equal to itself."""
    return (a == b) | (a.isnan() & b.isnan())


def assert_unchanged(case, before):
    for (name, x), old in zip(named_tensors(case).items(), named_tensors(before).values(), strict=True):
        assert same(x, old).all(), f"{name} changed"


def assert_same_effects(case, expected, before, tolerance):
    """Each row that the reference wrote in `expected` is close to it in `case`. All else is as it was `before`."""
    for (name, x), want, old in zip(
        named_tensors(case).items(), named_tensors(expected).values(), named_tensors(before).values(), strict=True
    ):
        x, want, old = x.cpu(), want.cpu(), old.cpu()  # or every row would wait for a GPU that other workers share
        changed = ~same(want, old)
        if not changed.any():
            assert same(x, old).all(), f"{name} changed"
            continue
        if not x.is_floating_point():
            assert x.tolist() == want.tolist(), name
            continue
        written_rows = changed.flatten(1).any(1)
        assert same(x, old)[~written_rows].all(), f"a row of {name} changed"
        for row in written_rows.nonzero().flatten().tolist():
            unwritten = want[row].isnan()
            assert x[row][unwritten].isnan().all(), f"too much of {name}[{row}] changed"
            assert_close(x[row][~unwritten], want[row][~unwritten], max(tolerance, TOLERANCE[x.dtype]))


def check(op, case, function=None, oracle=None):
    """Runs `op`, or a `function` that stands for it. Its output and all its effects must be the oracle's."""
    before, expected = cloned(case), cloned(case)
    want = (oracle or getattr(reference, op.__name__))(**expected)
    out = (function or op)(**case)
    assert out.dtype == case["v" if "v" in case else "x"].dtype
    assert_close(out, want)
    assert not out[(want == 0).all(-1)].any(), "padding must output exact zeros"
    assert_same_effects(case, expected, before, TOLERANCE[out.dtype])
    return out


def guarded(case):
    """A copy in which each tensor is followed by a row that would show a write just beyond its end."""
    return map_tensors(lambda x: torch.cat([x, torch.ones_like(x[:1])])[:-1], case)


def assert_guards_intact(case):
    for name, x in named_tensors(case).items():
        assert (x._base[-1] == 1).all(), f"wrote beyond {name}"


def as_padding(case, request):
    """The arguments that change when `request` becomes padding."""
    harmless = {"slots": case["slots"].index_fill(0, ints([request], torch.int64), -1)}
    if "cu_seqlens" in case:
        harmless["cu_seqlens"] = case["cu_seqlens"].clamp(max=len(case["v" if "v" in case else "x"]))
    return harmless


def check_poisoned(op, case, request, rows, oracle=None):
    """`request`, whose outputs are `rows`, must have the effects of padding, which are none."""
    case = guarded(case)
    before, expected = cloned(case), cloned(case)
    want = (oracle or getattr(reference, op.__name__))(**expected | as_padding(case, request))
    out = op(**case)
    assert out[rows].isnan().all()
    out[rows] = 0
    assert_close(out, want)
    assert_same_effects(case, expected, before, 1e-2)
    assert_guards_intact(case)


def capture(op, case):
    """A function that replays the call as a CUDA graph, and returns its output."""
    op(**cloned(case))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(**case)

    def replay(**case):
        graph.replay()
        return out

    return replay


def check_replay(op, case, changes, oracle=None):
    replay = capture(op, case)
    for name, value in changes.items():
        named_tensors(case)[name].copy_(value)
    eager = cloned(case)
    assert torch.equal(check(op, case, replay, oracle), op(**eager))
    assert_unchanged(case, eager)


def spaced(x):
    """A copy of x with gaps along every axis, and no alignment."""
    filler = NAN if x.is_floating_point() else 1
    view = x.new_full([2 * size + 1 for size in x.shape], filler)[(slice(1, None, 2),) * x.dim()]
    return view.copy_(x)


def axes_reversed(x):
    """A copy of x whose first axis is the one with stride 1."""
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


@strategies.composite
def batches(draw, lengths):
    """The lengths of up to four requests, and their slots (some padding) and flags."""
    sizes = draw(strategies.lists(lengths, min_size=1, max_size=4))
    slots = draw(strategies.permutations([-1, *range(len(sizes) + 1)]))[: len(sizes)]
    has_state = [draw(strategies.booleans()) for _ in sizes]
    return sizes, {"slots": slots, "has_state": has_state, "spare": draw(strategies.sampled_from([0, 3]))}
