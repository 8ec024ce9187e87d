"""The types of the attention functions' options."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

Window = tuple[int | None, int | None]

# Longer than any sequence, yet a position plus this fits the kernels' 32 bits. Callers write "no limit" as sys.maxsize.
FAR = 2**30

E4M3 = torch.float8_e4m3fn  # the one FP8 format of keys and values
E4M3_MAX = 448.0


class SignedWindow(NamedTuple):
    """A window whose negative sides are real bounds. In a plain tuple they are refused, as a likely -1 for None."""

    left: int | None
    right: int | None


class PagedOptions(TypedDict, total=False):
    """The keywords of `paged_attention` that do not change its return type."""

    cu_seqlens_q: Tensor | None
    seqused_q: Tensor | None
    first_key: Tensor | None
    causal: bool
    window: Window | None
    chunk: int | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    qv: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    num_splits: int | None
    out: Tensor | None


class AttentionOptions(PagedOptions, total=False):
    """The same for `attention`."""

    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
