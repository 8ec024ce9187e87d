"""What is compiled into an attention kernel, and the tensors that it is given."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from plait.core.portable.views import View

NOTHING = gl.constexpr(None)  # a bare None cannot be passed to a partition


class Registers(NamedTuple):
    """For each thread of the narrow kernel. The mixer gets what the others give up."""

    start: int
    loader: int
    scorer: int


class Form(NamedTuple):
    group: int  # query heads for each KV head
    dim: int
    value_dim: int
    latent: bool  # the values are keys too, of `qv`
    fp8: bool
    chunk: int
    page_size: int | None  # None without a table, and 0 if it has one page for each request
    rows: int  # of a job. A row is a (token, query head) pair, so a group shares every key that is loaded
    keys: int  # of a step
    box: int  # keys that the copy engine fetches at a time, or 1 if it is not used
    query_slots: int  # the entries of each ring
    key_slots: int
    value_slots: int
    outbox: bool = False  # whether shared memory has room for one
    pieces: int = 1  # entries that a step's values take, side by side
    segmented: bool = False  # whether requests are split only where `segments` or `chains` allows
    leaves: int = 1  # of a segment


class Queries(NamedTuple):
    cells: View
    boxes: gl.tensor | None  # a descriptor of the same, if a tile is whole tokens
    latent: View | None  # qv


class Keys(NamedTuple):
    """Keys or values."""

    cells: View
    boxes: gl.tensor | None  # a descriptor of the same, if the copy engine can fetch whole steps
    table: View | None
    page_count: gl.tensor


class Scoring(NamedTuple):
    scale: gl.tensor
    softcap: gl.tensor | None
    left: gl.tensor
    right: gl.tensor
    sinks: View | None
    k_scale: View | None
    v_scale: View | None


class Results(NamedTuple):
    out: View
    lse: View | None
    parts: View  # fp32 [slots, rows, value_dim], written in their place by a job that has only some of the keys
    part_logs: View  # their log-sum-exps in base 2, with the slots innermost
