"""What the drop-in tests share. Head sizes come from the native ops' tests, so that they share compiled kernels."""

from functools import partial

import pytest
import torch

from tests.delta.cases import SMALL, assert_same_effects, assert_unchanged, cloned, map_tensors, named_tensors, tokens
from tests.support import assert_close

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


def guarded(arguments):
    """Copies in which each tensor lies between two rows of ones, which show a write just outside it."""
    return map_tensors(lambda x: torch.cat([torch.ones_like(x[:1]), x, torch.ones_like(x[:1])])[1:-1], arguments)


def assert_guards_intact(arguments):
    for name, x in named_tensors(arguments).items():
        assert (x._base[[0, -1]] == 1).all(), f"wrote outside {name}"


def check_against(oracle, function, arguments):
    """The result and every write are the oracle's, which takes the same arguments. Returns the result."""
    before, expected = cloned(arguments), cloned(arguments)
    want, out = oracle(**expected), function(**arguments)
    assert_close(out, want)
    assert not out[want == 0].any(), "padding must output exact zeros"
    assert_same_effects(arguments, expected, before, 0)
    return out


def composable(function, arguments, others):
    """The `case` of `Composes`."""
    names = [name for name, x in arguments.items() if torch.is_tensor(x)]
    options = {name: x for name, x in arguments.items() if name not in names}
    return partial(function, **options), *({name: each[name] for name in names} for each in (arguments, others))
