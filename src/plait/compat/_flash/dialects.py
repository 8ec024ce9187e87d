"""Where the libraries give the same arguments different meanings."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from plait.core.checks import is_int
from plait.core.errors import InputError
from plait.softmax.options import SignedWindow, Window

_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
}


class Dialect(NamedTuple):
    error: type[Exception]  # for a bad input
    names: Mapping[str, str]  # of the native ops' arguments
    window: Callable[[int | None, int | None, bool], Window]  # from left, right and causal
    latent_layout: bool = False  # FA4's latent attention: an LSE with heads last, and one tensor as both k and v
    spare_rows: bool = False  # an unpaged cache may have more rows than there are requests


def _is_negative(side: int | None) -> bool:
    return side is not None and is_int(side) and side < 0  # the native checks name any other type


def _negative_is_open(left: int | None, right: int | None, causal: bool) -> Window:
    return None if _is_negative(left) else left, None if _is_negative(right) else right


def _open_if_both_negative(left: int | None, right: int | None, causal: bool) -> Window:
    return (None, None) if _is_negative(left) and _is_negative(right) else SignedWindow(left, right)


def _open_if_empty(left: int | None, right: int | None, causal: bool) -> Window:
    """SGLang's copy of FA4 drops a window that would hold no key. Any other negative side is a real bound."""
    right = 0 if causal else right
    return (None, None) if left is not None and right is not None and left + right < 0 else SignedWindow(left, right)


FA2 = Dialect(RuntimeError, {**_NAMES, "page_table": "block_table"}, _negative_is_open, spare_rows=True)
FA3 = Dialect(RuntimeError, _NAMES, _negative_is_open)
FA4 = Dialect(AssertionError, {**_NAMES, "sinks": "learnable_sink"}, _open_if_both_negative, latent_layout=True)
SGLANG3 = Dialect(InputError, _NAMES, _negative_is_open)
SGLANG4 = Dialect(AssertionError, _NAMES, _open_if_empty, latent_layout=True)
