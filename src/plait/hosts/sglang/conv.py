"""The causal convolutions. On CUDA too, GDN and KDA end in SGLang's Triton functions, as their channels come last."""

from typing import Any

from torch import Tensor

from plait.compat.sglang import causal_conv1d_fn, causal_conv1d_update
from plait.hosts.sglang.route import HALVES, Route

_MODULE = "sglang.kernels.ops.mamba.causal_conv1d_triton"


def _why_untimed(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> str | None:
    return None if x.dtype in HALVES and weight.shape[-1] == 4 else "only 16-bit inputs at width 4 have been timed"


def _why_update_untimed(x: Tensor, conv_state: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> str | None:
    return _why_untimed(x, weight)


PREFILL = Route("prefill convolution", f"{_MODULE}.causal_conv1d_fn", causal_conv1d_fn, _why_untimed, ("triton",))
UPDATE = Route(
    "decode convolution", f"{_MODULE}.causal_conv1d_update", causal_conv1d_update, _why_update_untimed, ("triton",)
)
ROUTES = (PREFILL, UPDATE)
