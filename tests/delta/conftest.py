import pytest

import plait
from tests.delta.cases import conv_case, decode_case, norm_case, prefill_case, with_outputs, with_ring

# A typical call of each op, for the promises that they all make.
TYPICAL = {
    "gdn prefill": (plait.delta_prefill, lambda: with_outputs(prefill_case("gdn", [70, 9]), [1, -1])),
    "kda prefill": (plait.delta_prefill, lambda: prefill_case("kda bounded", [70, 9])),
    "decode": (plait.delta_decode, lambda: decode_case("gdn softplus", 2)),
    "replay": (plait.delta_decode, lambda: with_ring(decode_case("kda bounded", 2), 4, [3, 1])),
    "conv": (plait.causal_conv, lambda: conv_case([70, 9])),
    "norm": (plait.gated_norm, lambda: norm_case(5, 4, 40)),
}


@pytest.fixture(params=TYPICAL)
def typical(request):
    """An op and its arguments."""
    op, build = TYPICAL[request.param]
    return op, build()
