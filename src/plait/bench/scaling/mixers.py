"""A middle rank's work in each mixer, checked and ready to time.

One device plays the whole group, and hands each rank what the others would send. All ranks hold the same tokens, so the
prompt is a shard's first half again and again, and then its second half as often.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

import plait
from plait import reference
from plait.bench.families.base import PLAIT_TOLERANCE, Random, WrongResult
from plait.bench.families.prefill import PrefillCase
from plait.bench.families.step import CONV_WIDTH
from plait.bench.scaling.setting import Setting
from plait.distributed import conv
from plait.distributed.delta import stages
from plait.distributed.delta.plan import Plan, Problem
from plait.distributed.halo import HaloPlan
from plait.distributed.pools import Pool
from plait.distributed.ring.accumulator import Accumulator
from plait.distributed.ring.plan import Launch
from plait.distributed.ring.route import bytes_sent
from plait.distributed.ring.runs import Mask

_SAMPLED = 16  # tokens

Splits = tuple[Sequence[int], Sequence[int]]  # the rows that a rank sends to each, and takes from each


class Work(NamedTuple):
    parts: dict[str, Callable[[], object]]  # each has run once
    error: float
    sent: int  # bytes in a layer, by the rank that sends most
    rounds: list[int]  # in each exchange, the most bytes that one rank sends or receives


def _checked(pairs: dict[str, tuple[Tensor, Tensor]]) -> float:
    """The largest relative L2 error of these (actual, expected)."""
    errors = []
    for part, pair in pairs.items():
        slabs = zip(*(x.reshape(-1).split(1 << 24) for x in pair), strict=True)  # a whole shard in fp64 may not fit
        norms = [torch.stack([(a.double() - b).norm(), b.double().norm()]) for a, b in slabs]
        difference, size = torch.stack(norms).norm(dim=0)
        errors.append((difference / size).nan_to_num(torch.inf, torch.inf).item())
        if errors[-1] > PLAIT_TOLERANCE:
            raise WrongResult(part, errors[-1], PLAIT_TOLERANCE)
    return max(errors)


def _delivered(messages: Sequence[Tensor], splits: Sequence[Splits], rank: int) -> Tensor:
    """What an all-to-all of each rank's message gives this one."""
    return torch.cat([x.split(list(sent))[rank] for x, (sent, _) in zip(messages, splits, strict=True)])


def _traffic(*exchanges: tuple[Sequence[Splits], int]) -> tuple[int, list[int]]:
    """`Work.sent` and `rounds`, from each exchange's splits and bytes in a row. A rank's own share takes no link."""
    moved = [
        [[(sum(rows) - rows[rank]) * row_bytes for rows in own] for rank, own in enumerate(splits)]
        for splits, row_bytes in exchanges
    ]
    most_sent = max(sum(sent for sent, _ in own) for own in zip(*moved, strict=True))
    return most_sent, [max(chain.from_iterable(exchange)) for exchange in moved]


def ring(setting: Setting) -> Work:
    """All queries see half of an earlier rank's keys, and half of them see all of a later rank's."""
    (heads, kv_heads, dim, value_dim), tokens, normal = (
        setting.model.attention,
        setting.shard,
        Random(setting.device).normal,
    )
    half, group, out = tokens // 2, heads // kv_heads, normal(1, tokens, heads, value_dim)
    q = normal(1, tokens, heads, dim)
    own, visiting = ([normal(1, tokens, kv_heads, size) for size in (dim, value_dim)] for _ in range(2))
    steps = {
        "own keys": (Launch(slice(0, tokens), slice(0, tokens), (None, 0), True, {}), own),
        "an earlier rank's": (Launch(slice(0, tokens), slice(0, half), (None, None), False, {}), visiting),
        "a later rank's": (Launch(slice(half, tokens), slice(0, tokens), (None, None), False, {}), visiting),
    }
    accumulator = Accumulator(q, None, None, {}, [launch for launch, _ in steps.values()], out)
    parts: dict[str, Callable[[], object]] = {
        name: partial(accumulator.add, launch, *keys) for name, (launch, keys) in steps.items()
    }
    for run in parts.values():
        run()

    pairs = {}
    for part, stop, visitors in (("an early query", half, [half]), ("a late query", tokens, [half, tokens])):
        k, v = (
            torch.cat([*(theirs[:, :count, -1:] for count in visitors), ours[:, :stop, -1:]], 1)
            for ours, theirs in zip(own, visiting, strict=True)
        )
        rows = slice(None), slice(stop - min(_SAMPLED, half), stop), slice(-group, None)
        pairs[part] = out[rows], reference.attention(q[rows], k, v, causal=True)
    token_bytes = kv_heads * (dim + value_dim) * q.element_size()
    sent = max(bytes_sent(setting.pieces, Mask(right=0), token_bytes))
    return Work(parts, _checked(pairs), sent, [tokens * token_bytes] * (setting.cluster.ranks - 1))


def delta_rule(setting: Setting) -> Work:
    """The fold is that of rank 0, which has the most heads. Plain calls on the halves in turn check the result."""
    model, middle, half = setting.model, setting.middle, setting.shard // 2
    case = PrefillCase(model.rule, model.key_heads, model.value_heads, (setting.shard,), model.dim, model.gate)
    inputs = case.inputs(setting.device)
    x, options = stages.Tokens(*inputs[:5], torch.empty_like(inputs.v)), inputs.options()
    pool, state = Pool(inputs.state, inputs.slots, None, -1), inputs.state.clone()

    plans = [Plan(own, Problem(model.value_heads, model.dim, model.dim, True, True)) for own in setting.requests()]
    maps, replies = [plan.maps for plan in plans], [plan.replies for plan in plans]
    messages = [stages.run_passes(plan, x, pool, False, options).message for plan in plans]
    folded = [stages.fold(plan, _delivered(messages, maps, rank)) for rank, plan in enumerate(plans)]
    run_passes = partial(stages.run_passes, plans[middle], x, pool, False, options)
    finish = partial(stages.finish, plans[middle], run_passes(), _delivered(folded, replies, middle), x.out, pool)
    finish()

    pairs, turns = {}, 2 * len(plans)
    for turn in range(turns):
        rows = slice(None), slice(0, half) if turn < len(plans) else slice(half, None)
        q, k, v, g, beta, _ = (tensor[rows] for tensor in x)
        expected = plait.delta_prefill(q, k, v, g, beta, state, **options)
        if turn in (middle, turns - 1 - middle):
            pairs[f"piece {turn}"] = x.out[rows], expected
            pairs[f"the start of piece {turn}"] = x.out[rows][:, :_SAMPLED], expected[:, :_SAMPLED]
    error = _checked(pairs | {"the final state": (pool.state, state)})
    parts: dict[str, Callable[[], object]] = {
        "passes": run_passes,
        "fold": partial(stages.fold, plans[0], _delivered(messages, maps, 0)),
        "correction": finish,
        "unsharded": partial(plait.delta_prefill, *x[:5], state, out=x.out, **options),
    }
    parts["unsharded"]()
    return Work(parts, error, *_traffic((maps, messages[0][0].nbytes), (replies, state[0, 0].nbytes)))


def convolution(setting: Setting) -> Work:
    model, middle, half, random = setting.model, setting.middle, setting.shard // 2, Random(setting.device)
    channels, halo = (2 * model.key_heads + model.value_heads) * model.dim, CONV_WIDTH - 1
    x, weight = random.normal(1, setting.shard, channels), random.normal(channels, CONV_WIDTH)
    pool = Pool(random.normal(1, channels, halo), random.permutation(1), None, -1)
    plans = [HaloPlan(own, halo, halo) for own in setting.requests()]
    splits = [(plan.sent_splits, plan.received_splits) for plan in plans]
    received = _delivered([conv.outgoing(plan, x) for plan in plans], splits, middle)

    def run() -> Tensor:
        conv.outgoing(plans[middle], x)
        return conv.convolve(plans[middle], x, received, pool, {"weight": weight})

    out, pairs = run(), {"the final state": (pool.state, x[:, -halo:].mT)}
    for part, piece, result in zip(
        ("the early piece", "the late piece"), x.split(half, 1), out.split(half, 1), strict=True
    ):
        window = torch.cat([piece[:, -halo:], piece[:, :_SAMPLED]], 1)
        pairs[part] = result[:, :_SAMPLED], reference.causal_conv(window, weight)[:, halo:]
    return Work({"convolution": run}, _checked(pairs), *_traffic((splits, x[0, 0].nbytes)))


MIXERS = {"ring": ring, "delta": delta_rule, "conv": convolution}
