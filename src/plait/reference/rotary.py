"""Rotary embedding in float64, token by token, as a product of complex numbers."""

import torch
from torch import Tensor


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: Tensor,
    *,
    interleaved: bool,
    advances: bool = True,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Token t of request n is at position `starts[n] + t`, or at `starts[n]` unless it `advances`."""
    out = x.to(torch.float64, copy=True)
    pairs = torch.arange(cos.shape[1], device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    for n, start in enumerate(starts.tolist()):
        tokens = out[n] if cu_seqlens is None else out[int(cu_seqlens[n]) : int(cu_seqlens[n + 1])]
        for t, token in enumerate(tokens):
            position = start + t if advances else start
            turn = torch.complex(cos[position].double(), sin[position].double())
            turned = torch.complex(token[:, real], token[:, imaginary]) * turn
            token[:, real], token[:, imaginary] = turned.real, turned.imag
    return out
