"""The one implementation behind FlashAttention 2, 3 and 4's drop-ins, and SGLang's front ends to them."""

from plait.compat._flash.dialects import FA2, FA3, FA4, SGLANG3, SGLANG4, Dialect
from plait.compat._flash.kvcache import NewTokens, attend_to_cache
from plait.compat._flash.merge import combine
from plait.compat._flash.options import NO_MODS, Options, splits_unless_default
from plait.compat._flash.stacked import split_heads, unstack
from plait.compat._flash.varlen import attend

__all__ = [
    "FA2",
    "FA3",
    "FA4",
    "NO_MODS",
    "SGLANG3",
    "SGLANG4",
    "Dialect",
    "NewTokens",
    "Options",
    "attend",
    "attend_to_cache",
    "combine",
    "split_heads",
    "splits_unless_default",
    "unstack",
]
