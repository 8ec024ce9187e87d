"""What the plugin knows about each function of SGLang that it takes over."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

KERNELS = "sglang.kernels.ops.attention"
LAYERS = "sglang.srt.layers"
LINEAR = f"{LAYERS}.attention.linear"
HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Route:
    """`run` and `why_untimed` take the target's arguments, and `run` gives its result.

    `run` refuses a call, before it writes anything, by raising InputError, BackendError or NotImplementedError.
    """

    name: str
    target: str
    run: Callable[..., Any]
    why_untimed: Callable[..., str | None] = lambda *args, **kwargs: None  # PLAIT_SGLANG=force does not ask
    backends: tuple[str, ...] = ("hopper",)  # those to try, unless forced
    only_forced: bool = False
    any_parameters: bool = False  # whether `run` is right however the target names them
    needs: "Route | None" = None  # without which this one would do harm
    fall_back: Callable[..., Any] | None = None  # takes the original and the arguments, if calling it is not enough
    promises: str | None = None  # a flag of the target's class, which holds while plait runs


def why_untimed_pool(activations: Tensor, pool: Tensor | None) -> str | None:
    if activations.dtype in HALVES and pool is not None and pool.shape[-2:] == (128, 128):
        return None
    return "only 16-bit heads of size 128 have been timed"


def why_untimed_method(self: object, q: Tensor, *args: Any, ssm_states: Tensor, **kwargs: Any) -> str | None:
    """For the `extend` and `decode` of a kernel class."""
    return why_untimed_pool(q, ssm_states)


def refuse_unknown(kwargs: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """A signature does not show what another version of SGLang has added to `**kwargs`."""
    for name, value in kwargs.items():
        if value is not None and name not in known:
            raise NotImplementedError(f"plait does not know the keyword {name}")
