"""Rotary tables for the op's tests and the drop-ins'."""

import torch

from tests.support import DEVICE

POSITIONS = 40


def tables(pairs=16, dtype=torch.bfloat16):
    """cos and sin of random angles, so that no two positions are alike."""
    angles = 7 * torch.rand(POSITIONS, pairs)
    return angles.cos().to(DEVICE, dtype), angles.sin().to(DEVICE, dtype)
