"""Runs the narrow kernel's own dealing code on NumPy integers, since Triton's interpreter does not run Gluon."""

import functools
import itertools
from types import FunctionType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

import plait
from plait.core.portable.launch import Gpu, Launch
from plait.softmax.hopper import attention, deal, segments, shares
from plait.softmax.hopper.jobs import FIELDS, RECORD, Batch, Job

EXTRAS = ("LEAF_STEPS", "PART_STEPS", "BY_LEAF", "RESUMES", "YIELDS")
# heads, KV heads, head sizes, whether the cache is FP8
SHAPES = {
    "256": (16, 2, (256, 256), False),
    "256 fp8": (16, 2, (256, 256), True),
    "128": (32, 8, (128, 128), False),
    "64": (3, 1, (64, 64), False),
    "latent 12": (12, 1, (64, 512), False),
    "latent 32": (32, 1, (64, 512), False),
    "latent 48 fp8": (48, 1, (64, 512), True),
}
PAGE = 16


def call_of(shape, requests, **options):
    """A packed batch of (queries, keys), with a table that is just wide enough, so that the scratch is at its least."""
    heads, kv_heads, sizes, fp8 = SHAPES[shape]
    queries, keys = zip(*requests, strict=True)
    q, qv = (torch.empty(sum(queries), heads, size, dtype=torch.bfloat16) for size in sizes)
    cache = (torch.empty(1, PAGE, kv_heads, size, dtype=torch.float8_e4m3fn if fp8 else q.dtype) for size in sizes)
    table = torch.empty(len(keys), max(keys) // PAGE + 1, dtype=torch.int32)
    lengths, bounds = (torch.tensor(x, dtype=torch.int32) for x in (keys, [0, *itertools.accumulate(queries)]))
    with mock.patch("plait.softmax.ops._ATTENTION") as op:
        options |= {"cu_seqlens_q": bounds, "qv": qv if "latent" in shape else None, "causal": True}
        plait.paged_attention.__wrapped__(q, *cache, table, lengths, **options)
    return op.call_args.args[0]


class Value(np.ndarray):
    """Like a Triton tensor, it never changes in place, and its division rounds towards zero."""

    def to(self, dtype):
        return self.astype(dtype)

    def __floordiv__(self, other):
        return np.floor_divide(self - np.fmod(self, other), other)

    __iadd__, __iand__ = np.ndarray.__add__, np.ndarray.__and__


def value(x):
    x = np.asarray(x)
    return x.astype(bool if x.dtype == bool else np.int32).view(Value)


def fetch(x, index, mask):
    positions, mask = np.broadcast_arrays(*index, mask)
    assert ((positions >= 0) & (positions < len(x.base)))[mask].all()
    return value(np.where(mask, x.base.numpy().take(positions, mode="clip"), 0))


def reduce(xs, axis, combine):
    """Both reductions of `shares` end in maxima, and one starts with a sum."""
    first = np.sum if combine.__name__ == "_sum_and_latest" else np.max
    return value(first(xs[0])), *(value(np.max(x)) for x in xs[1:])


class Dealt(NamedTuple):
    form: tuple
    batch: Batch
    jobs: list  # for each block, in the order in which it does them
    listed: list  # (entry, job) for each write to the merge's list
    counts: list  # each write to its length
    slots: int  # that the scratch has


def unpack(record):
    extras = {name.lower(): int(record[getattr(segments, name).value]) for name in EXTRAS}
    return SimpleNamespace(**Job(*record[: FIELDS.value].tolist())._asdict(), **extras)


def deal_launch(blocks, arguments):
    now = SimpleNamespace(block=None)
    language = SimpleNamespace(
        int32=np.int32,
        uint32=np.uint32,
        to_tensor=value,
        where=lambda *xs: value(np.where(*xs)),
        minimum=lambda *xs: value(np.minimum(*xs)),
        maximum=lambda *xs: value(np.maximum(*xs)),
        cdiv=lambda x, y: value(x + y - 1) // y,
        arange=lambda first, end, layout: value(np.arange(first, end)),
        zeros=lambda shape, dtype, layout: value(np.zeros(shape)),
        associative_scan=lambda x, axis, larger: np.maximum.accumulate(x),
        reduce=reduce,
        num_warps=lambda: 4,
        num_programs=lambda axis: value(blocks),
        program_id=lambda axis: value(now.block),
        store=lambda counts, count, mask: mask and counts.append(int(count)),
    )
    stand_ins = {
        "fetch": fetch,
        "running_sum": np.cumsum,
        "record_of": lambda job: value([*job, *[0] * (RECORD.value - len(job))]),
        "_post": lambda jobs, count, record, form: record[0] and jobs.append(unpack(record)),
        "_list_part": lambda listed, entry, record, mask: mask and listed.append((int(entry), unpack(record))),
        **dict.fromkeys(("by_lane", "_start_merge", "gdc_wait"), lambda *_: None),
    }

    @functools.cache
    def on_host(function):
        scope = function.__globals__
        names = {
            name: stand_ins.get(name) or translate(scope[name]) for name in function.__code__.co_names if name in scope
        }
        return FunctionType(function.__code__, names)

    def translate(x):
        if x is gl or x is tl:
            return language
        if isinstance(x, tl.constexpr):
            return x.value
        return on_host(x.fn) if isinstance(x, triton.runtime.KernelInterface) else x

    sizes = (value(arguments[name]) for name in Batch._fields[1:])
    batch, form, most_parts = Batch(arguments["lengths"], *sizes), arguments["F"], value(arguments["most_parts"])
    dealt = Dealt(form, batch, [[] for _ in range(blocks)], [], [], len(arguments["part_jobs"]))
    for now.block, jobs in enumerate(dealt.jobs):
        stretch = on_host(shares.find_stretch.fn)(batch, most_parts, form)
        on_host(deal.deal_jobs.fn)(jobs, batch, stretch, most_parts, dealt.listed, dealt.counts, form)
    return dealt


def deal_call(call, processors):
    """What each of a call's launches of the narrow kernel deals."""
    launches = []
    with (
        mock.patch.object(attention, "describe", lambda device: Gpu(processors, 227 << 10, 90, True)),
        mock.patch.object(attention, "_wide_launches", lambda *_: [lambda: None] * 2),
        mock.patch.object(Launch, "run", lambda launch, device: launches.append(launch)),
    ):
        attention.launch(call)
    return [deal_launch(x.blocks, x.constants) for x in launches if x.kernel is attention.narrow_kernel]
