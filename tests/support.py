"""What the tests share."""

from importlib import metadata
from itertools import accumulate

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_HOPPER = DEVICE == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
# Small batches get another Hopper kernel than large ones, so tests also run with the latter forced.
HOPPER = ["hopper", "hopper whole"]
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1e-2, torch.float32: 1e-4}

needs_package_index = pytest.mark.skipif(
    not all(list(metadata.distributions(name=name)) for name in ("plait-attn", "build", "pip")),
    reason="needs a package index, and plait installed with its dev extra, as `make test` does",
)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def boundaries(lengths, dtype=torch.int32):
    return ints([0, *accumulate(lengths)], dtype)


def assert_close(actual, expected, tolerance=None):
    """Relative L2 error within the tolerance (by default, that of actual's dtype). Infinities must match exactly."""
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    infinite = expected.isinf()
    assert torch.equal(actual[infinite], expected[infinite])
    error, size = (actual - expected)[~infinite].norm(), expected[~infinite].norm()
    assert error <= tolerance * size, f"relative error {error / size:.3g} is above {tolerance}"
