"""Attention residuals beside sequence parallelism's collectives. Rank r owns tokens [r T, (r + 1) T) and their bank."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from plait.core.backend import is_switched_on
from plait.core.checks import Dims
from plait.core.op import refuse_overlaps
from plait.core.shortcut import shortcut
from plait.distributed import peers, transport
from plait.distributed.agreement import agreement
from plait.distributed.calls import MixCall
from plait.distributed.opaque import TURN, Opaque, name_of
from plait.residual.calls import ResidualCall
from plait.residual.checks import checked_call
from plait.residual.ops import MIX

_IN_PLACE = (("out", "addend"), ("prefix_out", "addend"), ("prefix_out", "prefix"))


@shortcut
def _mix(*fields: Any) -> None:
    MIX(ResidualCall._make(fields))


def mix_from_peers(call: ResidualCall, partials: list[Tensor]) -> None:
    """The prefix is the sum of `partials`, each like it. Their order is that of the sum."""
    _mix(*call._replace(summands=partials[:-1], prefix=partials[-1]))


def mix_to_peers(call: ResidualCall, outs: list[Tensor]) -> None:
    _mix(*call._replace(out=outs[0], copies=outs[1:]))


def _own_tokens(dims: Dims, name: str, whole: Tensor, bank: Tensor, group: ProcessGroup) -> slice:
    """This rank's rows of `whole`, which has every rank's."""
    dims.check("bank", bank, "tokens rows hidden")
    dims.check(name, whole, "all_tokens hidden", (bank.dtype,))
    tokens, ranks = dims["tokens"], group.size()
    if dims["all_tokens"] != ranks * tokens:
        dims.fail(
            f"{name} has {dims['all_tokens']} tokens, but must have {ranks * tokens}: "
            f"the {tokens} of bank for each of {ranks} ranks",
            "pad the batch to a multiple of the ranks, and give each a bank for its own tokens",
        )
    return slice(group.rank() * tokens, (group.rank() + 1) * tokens)


def _check_memory(function: str, call: ResidualCall, others: dict[str, Tensor]) -> None:
    """The op would refuse these on one rank alone, and after the others had begun."""
    names = "bank", "score_weight", "norm_weight", "addend", "out", "prefix_out"
    given = {name: getattr(call, name) for name in names} | others
    written = [name for name in ("out", "prefix_out", "bank") if name not in call.unwritten]
    refuse_overlaps(function, given, written, _IN_PLACE)


def _shared_facts(function: str, name: str, whole: Tensor, call: ResidualCall, direct: bool) -> dict[str, object]:
    facts = {f"the shape of {name}": whole.shape, f"the dtype of {name}": whole.dtype, "peer_buffers": direct}
    facts |= {option: getattr(call, option) for option in ("nvb", "write_prefix", "eps", "norm_eps")}
    if direct:
        peers.check_shareable(function, name, whole)
        facts[f"the offset of {name} in its allocation"] = whole.storage_offset()
    return facts


def _is_direct(peer_buffers: bool | None) -> bool:
    return is_switched_on("PLAIT_PEER_BUFFERS") if peer_buffers is None else bool(peer_buffers)


def attn_residual_reduce_scatter(
    partial: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None = None,
    *,
    nvb: int,
    group: ProcessGroup | None = None,
    eps: float = 1e-6,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
    out: Tensor | None = None,
    peer_buffers: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Sums `partial` [ranks * tokens, hidden] over the ranks, and mixes this rank's tokens. Returns (out, prefix_out).

    The sum, rounded to its dtype, is the prefix of `plait.attn_residual`, whose other arguments these are. All of them
    and both results cover only this rank's tokens. `partial` is not changed.

    With `peer_buffers`, which defaults to PLAIT_PEER_BUFFERS, `partial` is in symmetric memory and the kernel reads
    every rank's.
    """
    if is_dynamo_compiling():
        shape = bank.shape[0], bank.shape[-1]
        out = partial.new_empty(shape) if out is None else out
        prefix_out = partial.new_empty(shape) if prefix_out is None else prefix_out
        tensors = partial, bank, score_weight, norm_weight, addend, out, prefix_out
        _SCATTER(MixCall(*tensors, nvb, eps, norm_eps, bool(write_prefix), peer_buffers, name_of(group), TURN))
        return out, prefix_out
    function, direct = "attn_residual_reduce_scatter", _is_direct(peer_buffers)
    group = transport.resolve(group, function=function)
    with agreement(function, group, partial) as facts:
        dims = Dims(function)
        own = _own_tokens(dims, "partial", partial, bank, group)
        prefix_out = partial.new_empty(dims["tokens"], dims["hidden"]) if prefix_out is None else prefix_out
        call = checked_call(
            dims,
            *(partial[own], bank, score_weight, norm_weight),
            nvb=nvb,
            eps=eps,
            norm_eps=norm_eps,
            addend=addend,
            prefix_out=prefix_out,
            write_prefix=write_prefix,
            out=out,
        )
        _check_memory(function, call, {"partial": partial, "this rank's part of partial": call.prefix})
        facts |= _shared_facts(function, "partial", partial, call, direct)

    if direct and partial.numel():
        buffers, barrier = peers.find_peers(function, "partial", partial, group)
        barrier()  # every rank has written its own
        mix_from_peers(call, [buffer[own] for buffer in buffers])
        barrier()  # and may now write it again
    else:
        summed = prefix_out if addend is None else prefix_out.new_empty(prefix_out.shape)
        transport.reduce_scatter(summed, partial, group, function=function)
        _mix(*call._replace(prefix=summed, prefix_out=None if addend is None else prefix_out))
    return call.out, prefix_out


def attn_residual_all_gather(
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None = None,
    *,
    nvb: int,
    group: ProcessGroup | None = None,
    eps: float = 1e-6,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
    out: Tensor | None = None,
    peer_buffers: bool | None = None,
) -> Tensor:
    """Mixes this rank's tokens as `plait.attn_residual` does, and gathers. Returns `out` [ranks * tokens, hidden].

    `out` is the same on every rank, and every other tensor covers only this rank's tokens.

    With `peer_buffers`, which defaults to PLAIT_PEER_BUFFERS, `out` is in symmetric memory and the kernel writes every
    rank's.
    """
    if is_dynamo_compiling():
        out = prefix.new_empty(dist.get_world_size(group) * prefix.shape[0], prefix.shape[-1]) if out is None else out
        tensors = prefix, bank, score_weight, norm_weight, addend, out, prefix_out
        _GATHER(MixCall(*tensors, nvb, eps, norm_eps, bool(write_prefix), peer_buffers, name_of(group), TURN))
        return out
    function, direct = "attn_residual_all_gather", _is_direct(peer_buffers)
    group = transport.resolve(group, function=function)
    with agreement(function, group, prefix) as facts:
        dims = Dims(function)
        dims.check("prefix", prefix, "tokens hidden", fix="flatten the axes before the last into one")
        if out is None and direct:
            dims.fail("peer_buffers needs an out", "allocate it with torch.distributed._symmetric_memory.empty")
        out = prefix.new_empty(group.size() * dims["tokens"], dims["hidden"]) if out is None else out
        own = _own_tokens(dims, "out", out, bank, group)
        call = checked_call(
            dims,
            *(prefix, bank, score_weight, norm_weight),
            nvb=nvb,
            eps=eps,
            norm_eps=norm_eps,
            addend=addend,
            prefix_out=prefix_out,
            write_prefix=write_prefix,
            out=out[own],
        )
        for written in (out, call.out):
            _check_memory(function, call._replace(out=written), {"prefix": prefix})
        facts |= _shared_facts(function, "out", out, call, direct)

    if direct and out.numel():
        buffers, barrier = peers.find_peers(function, "out", out, group)
        barrier()  # every rank has finished with what its own held
        rank = group.rank()
        mix_to_peers(call, [call.out, *(buffer[own] for buffer in buffers[rank + 1 :] + buffers[:rank])])
        barrier()  # and may now read it
    else:
        _mix(*call)
        transport.all_gather(out, call.out, group, function=function)
    return out


def _as_op(function: Callable[..., object]) -> Opaque:
    return Opaque(function.__name__, MixCall, lambda x, **rest: function(x, **rest), ("bank", "out", "prefix_out"))


_SCATTER, _GATHER = _as_op(attn_residual_reduce_scatter), _as_op(attn_residual_all_gather)
