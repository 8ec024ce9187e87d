"""SGLang's merge of two partial attention results."""

import torch
from torch import Tensor

from plait.compat._errors import on_behalf_of
from plait.compat._flash.merge import HEADS_LAST
from plait.core.checks import Dims
from plait.softmax.ops import merge_attention

_FUNCTION = "merge_state_triton"


def merge_state_triton(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output: Tensor | None = None,
    output_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges attention over two disjoint sets of keys. Returns `(output, output_lse)`, which may be one of the parts.

    Outputs are [tokens, heads, dim], and LSEs fp32 [tokens, heads]. A part whose LSE is infinite is empty, and two
    empty parts give 0 and -inf.
    """
    dims = Dims(_FUNCTION)
    dims.check("prefix_output", prefix_output, "tokens heads dim")
    dims.check("suffix_output", suffix_output, "tokens heads dim")
    dims.optional("output", output, "tokens heads dim")
    dims.check("prefix_lse", prefix_lse, "tokens heads", (torch.float32,), HEADS_LAST)
    dims.check("suffix_lse", suffix_lse, "tokens heads", (torch.float32,), HEADS_LAST)
    dims.optional("output_lse", output_lse, "tokens heads", (torch.float32,), HEADS_LAST)
    if output is None:
        output = prefix_output.new_empty(prefix_output.shape)
    with on_behalf_of(_FUNCTION, {"out": "output"}):
        _, lse = merge_attention((prefix_output, suffix_output), (prefix_lse.T, suffix_lse.T), out=output)
    return output, lse.T.contiguous() if output_lse is None else output_lse.copy_(lse.T)
