"""SGLang's fused attention residual, alone and with its collectives."""

import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from plait.compat._errors import fail_as, on_behalf_of
from plait.core.checks import Dims, fail, is_int
from plait.distributed.agreement import agreement
from plait.distributed.residual import attn_residual_all_gather, attn_residual_reduce_scatter
from plait.residual.ops import attn_residual

_ALIASES = {"prefix": "prefix_sum", "score_weight": "cw", "norm_weight": "ow", "partial": "input", "addend": "residual"}

_registered: dict[int, Any] = {}  # by world size


def _check_nvb(function: str, bank: Tensor, nvb: int, write_prefix: bool) -> None:
    """Other faults of these arguments are left to later checks, which raise another type."""
    has_rows = isinstance(bank, Tensor) and bank.dim() == 3
    if has_rows and isinstance(nvb, (int, Integral)) and not 0 <= nvb <= bank.shape[1] - write_prefix:
        fail(
            function,
            f"nvb must be in [0, {bank.shape[1] - write_prefix}], got {nvb}",
            f"it counts the valid rows of bank, which has {bank.shape[1]}; write_prefix needs a free row after them",
        )


def _check_layouts(function: str, tensors: Mapping[str, Tensor]) -> None:
    for name, x in tensors.items():
        Dims(function).rank(name, x)
        if not x.is_contiguous() or not (x.dtype == torch.bfloat16 or (name == "cw" and x.dtype == torch.float32)):
            problem = f"{name} must be contiguous bfloat16, got {x.dtype} with strides {x.stride()}"
            fail(function, problem, "plait.attn_residual takes any strides and float dtype")


def attn_res_fused_tma(
    prefix_sum: Tensor,
    bank: Tensor,
    cw: Tensor,
    ow: Tensor,
    out: Tensor,
    nvb: int,
    eps: float,
    *,
    write_prefix: bool = False,
) -> None:
    """Writes to `out` the normalised mix of `prefix_sum` [tokens, hidden] and the first `nvb` rows of `bank`.

    `write_prefix` also copies `prefix_sum` to `bank[:, nvb]`. Tensors are contiguous bf16, and `cw` may be fp32.
    """
    function = "attn_res_fused_tma"
    _check_nvb(function, bank, nvb, write_prefix)
    with on_behalf_of(function, _ALIASES, RuntimeError):
        _check_layouts(function, {"prefix_sum": prefix_sum, "bank": bank, "cw": cw, "ow": ow, "out": out})
        attn_residual(prefix_sum, bank, cw, ow, nvb=nvb, eps=eps, write_prefix=write_prefix, out=out)


def register_comm(comm: Any) -> None:
    """Serves the collectives of its world size with `comm`: a ProcessGroup, or SGLang's Communicator.

    The latter stands for SGLang's attention TP group, or outside SGLang for the default group.
    """
    size = comm.size() if isinstance(comm, ProcessGroup) else getattr(comm, "world_size", None)
    if size is None or not is_int(size):
        problem = f"comm must be a ProcessGroup or have a world_size, got {type(comm).__name__}"
        fail_as(TypeError, "register_comm", problem, "pass the group of the ranks that share the batch")
    if _registered.setdefault(size, comm) is not comm:
        problem = f"a different communicator is already registered for world_size={size}"
        fail_as(AssertionError, "register_comm", problem, "plait.distributed's functions take a group in each call")


def _host_group() -> Any:
    if sglang := sys.modules.get("sglang.srt.distributed.parallel_state"):
        return sglang.get_attn_tp_group().device_group
    return dist.group.WORLD


def _group_of(function: str, world_size: int) -> ProcessGroup:
    if world_size not in _registered:
        fail_as(KeyError, function, f"no communicator is registered for world_size={world_size}", "call register_comm")
    comm = _registered[world_size]
    if isinstance(comm, ProcessGroup):
        return comm
    group = _host_group()
    if group is None or (group.size(), group.rank()) != (world_size, getattr(comm, "rank", group.rank())):
        problem = f"no process group is known to have the {world_size} ranks of the registered communicator"
        fail_as(RuntimeError, function, problem, "pass their ProcessGroup to register_comm instead")
    return group


def _checked_group(
    function: str, world_size: int, tensors: Mapping[str, Tensor], nvb: int, write_prefix: bool, max_blocks: int
) -> ProcessGroup:
    bank = tensors["bank"]
    if world_size not in _registered:  # SGLang looks at nvb first
        _check_nvb(function, bank, nvb, write_prefix)
    group = _group_of(function, world_size)
    with agreement(function, group, bank):
        _check_nvb(function, bank, nvb, write_prefix)
    with on_behalf_of(function, {}, RuntimeError), agreement(function, group, bank):
        _check_layouts(function, tensors)
        if not is_int(max_blocks) or max_blocks <= 0:
            fail(
                function,
                f"max_blocks must be positive, got {max_blocks!r}",
                "leave it out, as plait sizes its own grid",
            )
    return group


def attn_res_fused_pull_rs(
    world_size: int,
    input: Tensor,
    residual: Tensor | None,
    bank: Tensor,
    cw: Tensor,
    ow: Tensor,
    out: Tensor,
    prefix_out: Tensor,
    nvb: int,
    eps: float,
    *,
    input_mc_ptr: int | None = None,
    max_blocks: int = 128,
) -> tuple[Tensor, Tensor]:
    """Sums `input` [world_size * tokens, hidden] over the ranks, and adds `residual` to this rank's tokens.

    That goes to `prefix_out`, and its normalised mix to `out`. `input_mc_ptr` and `max_blocks` change nothing.
    """
    function = "attn_res_fused_pull_rs"
    tensors = {"input": input, "bank": bank, "cw": cw, "ow": ow, "out": out, "prefix_out": prefix_out}
    tensors |= {} if residual is None else {"residual": residual}
    group = _checked_group(function, world_size, tensors, nvb, False, max_blocks)
    with on_behalf_of(function, _ALIASES, RuntimeError):
        return attn_residual_reduce_scatter(
            input, bank, cw, ow, nvb=nvb, group=group, eps=eps, addend=residual, prefix_out=prefix_out, out=out
        )


def attn_res_fused_direct_ag(
    world_size: int,
    prefix_sum: Tensor,
    bank: Tensor,
    cw: Tensor,
    ow: Tensor,
    out: Tensor,
    nvb: int,
    eps: float,
    *,
    output_mc_ptr: int | None = None,
    max_blocks: int = 128,
    write_prefix: bool = False,
) -> Tensor:
    """`attn_res_fused_tma` on this rank's tokens, gathered into `out` [world_size * tokens, hidden] on every rank.

    `output_mc_ptr` and `max_blocks` change nothing.
    """
    function = "attn_res_fused_direct_ag"
    tensors = {"prefix_sum": prefix_sum, "bank": bank, "cw": cw, "ow": ow, "out": out}
    group = _checked_group(function, world_size, tensors, nvb, write_prefix, max_blocks)
    with on_behalf_of(function, _ALIASES, RuntimeError):
        return attn_residual_all_gather(
            prefix_sum, bank, cw, ow, nvb=nvb, group=group, eps=eps, write_prefix=write_prefix, out=out
        )
