"""One Sharding serves every layer of a hybrid stack: the convolution, GDN, KDA, the norm, attention and residuals."""

import pytest
import torch

from examples.context_parallel import compare
from plait.distributed import Sharding
from tests.support import DEVICE, TOLERANCE


def errors_of_the_stack(group, layout):
    return compare(Sharding([150, 2, 0, 41], group=group, **layout), torch.device(DEVICE), torch.float32)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {}),
        (3, {"layout": "zigzag"}),
        (4, {"layout": "zigzag"}),
        (4, {"sizes": [2, 0, 149, 42]}),
        pytest.param("nccl", {"layout": "zigzag"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_its_output_and_pools_are_those_of_one_device(ranks, size, layout):
    for errors in ranks.run(size, errors_of_the_stack, layout, check=True):
        assert len(errors) == 5
        assert all(error <= TOLERANCE[torch.float32] for error in errors.values()), errors
