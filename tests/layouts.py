"""Copies of a tensor with the strides that hosts produce, and bitwise comparison."""

import math

import torch

LAYOUTS = ("dense", "unaligned rows", "outer axes swapped", "every other")
# A different layout for each of four tensors. Only rotations, since each mix compiles a kernel on a GPU.
MIXED_LAYOUTS = [LAYOUTS[shift:] + LAYOUTS[:shift] for shift in range(len(LAYOUTS))]


def relaid(x, layout):
    """A copy of x. The gaps between its elements hold NaN, or -1."""
    gap = math.nan if x.is_floating_point() else -1
    *outer, last = x.shape
    if layout == "unaligned rows":
        return x.new_full((*outer, last + 3), gap)[..., 1:-2].copy_(x)
    if layout == "every other":
        return x.new_full((*outer, 2 * last), gap)[..., ::2].copy_(x)
    if layout == "outer axes swapped" and outer:
        return x.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
    return x.clone(memory_format=torch.contiguous_format)


def storage(x):
    """All the memory that x is a view of."""
    return x.new_empty(0).set_(x.untyped_storage())


def same_bits(a, b):
    """Like torch.equal, but NaN equals itself."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))
