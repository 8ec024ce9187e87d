"""Views of q, k and v in the one tensor that the `*packed_func` functions take."""

from torch import Tensor

from plait.compat._errors import fail_as
from plait.core.checks import is_int


def unstack(function: str, error: type[Exception], name: str, x: Tensor, *, packed: bool) -> tuple[Tensor, ...]:
    """`name` is "kv" or "qkv", and has a letter for each part."""
    if not isinstance(x, Tensor) or x.dim() != 5 - packed or x.shape[-3] != len(name):
        got = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        problem = f"{name} must be [{'' if packed else 'batch, '}tokens, {len(name)}, heads, dim], got {got}"
        fail_as(error, function, problem, f"pass torch.stack([{', '.join(name)}], -3)")
    return x.unbind(-3)


def split_heads(function: str, qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """qkv is [batch, tokens, heads, dim], with the heads of q, then of k, then of v."""
    heads = qkv.shape[2]
    if num_heads_q is None or not is_int(num_heads_q) or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        problem = f"qkv has {heads} heads, which must be num_heads_q + 2 * kv_heads, but num_heads_q is {num_heads_q}"
        fail_as(AssertionError, function, problem, "pass q's head count, or qkv as [batch, tokens, 3, heads, dim]")
    kv_heads = (heads - num_heads_q) // 2
    return qkv.split([num_heads_q, kv_heads, kv_heads], 2)
