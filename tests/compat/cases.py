"""What the drop-in tests share. Head sizes come from the native ops' tests, so that they share compiled kernels."""

import pytest
import torch

from tests.delta.cases import SMALL, assert_unchanged, cloned, tokens

H, HV, K, V = SMALL
TOLERANCE = 1e-2  # of an fp32 state or LSE that comes from bf16 inputs


def inputs(rule, *axes, **layout):
    """(q, k, v, g, beta), and the options that tell the reference how to read them."""
    options = tokens(rule, *axes, **layout)
    return [options.pop(name) for name in ("q", "k", "v", "g", "beta")], options


def raises(kind, phrase, function, arguments):
    """The call raises `kind`, names the function, and writes nothing."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.device.type != "meta"}
    tensors = {name: x for name, x in tensors.items() if x.element_size() > 1}
    before = cloned(tensors)
    with pytest.raises(kind) as caught:
        function(**arguments)
    assert phrase in str(caught.value)
    assert function.__name__ in str(caught.value)
    assert_unchanged(tensors, before)
    return str(caught.value)


def changed(arguments, changes):
    """`arguments` with each change applied: a new value, or a function of the old one."""
    return arguments | {name: new(arguments[name]) if callable(new) else new for name, new in changes.items()}


def last_strided(x):
    return torch.stack([x, x], -1)[..., 0]


def on_meta(x):
    return x.to("meta")


def phrase_id(value):
    return value if isinstance(value, str) else getattr(value, "__name__", "")
