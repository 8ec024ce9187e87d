"""Kimi K3's modules around an attention residual."""

from types import SimpleNamespace

from sglang.srt.layers.layernorm import RMSNorm

from tests.hosts.sglang.host import DTYPE
from tests.support import DEVICE, randn


def norm_of(hidden, eps):
    norm = RMSNorm(hidden, eps, weight_dtype=DTYPE, force_native=True).to(DEVICE)  # its CUDA kernel is sgl_kernel's
    norm.weight.data += randn(hidden, dtype=DTYPE) / 4
    return norm


def modules_of(hidden):
    """The score's projection and norm, and the output's norm."""
    projection = SimpleNamespace(weight=randn(1, hidden, dtype=DTYPE) / hidden**0.5)
    return projection, norm_of(hidden, 0.25), norm_of(hidden, 0.5)
