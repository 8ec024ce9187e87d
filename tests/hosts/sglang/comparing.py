"""Runs the same work on plait and on SGLang's own kernels."""

import torch

from plait.core.op import record_choices
from tests.hosts.sglang.host import without_plait
from tests.support import DEVICE, ON_HOPPER, assert_close

WITH_HOPPER_KERNELS = {"delta_prefill", "delta_decode", "attn_residual", "attention"}
TOLERANCE = 1.5e-2 if DEVICE == "cuda" else 3e-3  # both sides round


def on_plait(step, *ops):
    """The step's result. plait must have run exactly these ops, on the best backend that the device has."""
    with record_choices() as choices:
        result = step()
    assert [choice.op for choice in choices] == list(ops)
    if DEVICE == "cuda":
        best = ["hopper" if ON_HOPPER and op in WITH_HOPPER_KERNELS else "triton" for op in ops]
        assert [choice.backend for choice in choices] == best
    return result


def on_sglang(step):
    with without_plait():
        return on_plait(step)


def in_graph(step, slots=None):
    """Like SGLang, warms up and captures with every row padding, and then replays with the real `slots`."""
    if DEVICE == "cpu":
        return step

    def capture_and_replay():
        real = None if slots is None else slots.clone()
        if slots is not None:
            slots.fill_(-1)
        with record_choices():
            for _ in range(3):  # so that the capture takes the shortcuts
                step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        if slots is not None:
            slots.copy_(real)
        graph.replay()
        return result

    return capture_and_replay


def assert_same(actual, expected):
    """Of two dictionaries of tensors. Reports every one that differs."""
    assert actual.keys() == expected.keys()
    faults = []
    for name, x in actual.items():
        try:
            assert x.dtype == expected[name].dtype
            assert_close(x, expected[name], TOLERANCE)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)
