"""Serves random traffic for 10,000 steps in CUDA graphs, or on a CPU for a few dozen. `pytest -s` shows a summary."""

import contextlib
import ctypes
import gc
import mmap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton

import plait
from plait.cli.demo.memory import Memory
from plait.core.op import record_choices
from tests.soak.server import CHECKS, EVENTS, Server, Traffic
from tests.soak.stacks import Kimi, Qwen
from tests.support import DEVICE, ON_HOPPER

LONG = Traffic(
    steps=10_000,
    slots=40,
    longest=1024,
    prompt=120,
    answer=70,
    prefill_rows=4,
    prefill_tokens=256,
    verify_rows=8,
    sample_every=200,
    cancelled=0.006,
    least_events=100,
    least_checks=5,
)
SHORT = Traffic(
    steps=30,
    slots=4,
    longest=64,
    prompt=12,
    answer=8,
    prefill_rows=3,
    prefill_tokens=16,
    verify_rows=2,
    sample_every=1,
    cancelled=0.04,
    least_events=1,
    least_checks=1,
)
TOLERANCE = 1e-2
HOPPER_OPS = {"attention", "attn_residual", "replay_flush"}
HOPPER_OPS |= {"delta_prefill", "delta_decode", "delta_verify", "delta_commit"}
HOST_GROWTH = 128 << 20  # bytes, which the C allocator and the reference's libraries may keep


class Usage(NamedTuple):
    allocated: int
    reserved: int
    host: int


def usage(server):
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    pages = Path("/proc/self/statm")
    host = int(pages.read_text().split()[1]) * mmap.PAGESIZE - server.recorded_bytes if pages.exists() else 0
    return Usage(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host)


@torch.inference_mode()
def soak(stack, traffic, monkeypatch):
    """Returns what went wrong."""
    for variable in ("PLAIT_BACKEND", "PLAIT_CHECK"):
        monkeypatch.delenv(variable, raising=False)
    gc.collect()  # an earlier test's graphs must not be freed during a capture
    with record_choices() as choices:
        server = Server(stack, torch.device(DEVICE), traffic)
    compiled, usages = [], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for step in range(1, traffic.steps + 1):
        server.step(step)
        if step % 1000 == 0:
            usages.append(usage(server))
        if server.worst[0] > 10 * TOLERANCE:
            break
    server.drain()
    usages.append(usage(server))

    events, (error, mixer, token), first = server.events, server.worst, usages[0]
    allocated, reserved, host = (max(values) - values[0] for values in zip(*usages, strict=True))
    counts = ", ".join(f"{events[name]} {name}" for name in (*EVENTS, *CHECKS, "checked tokens"))
    print(
        f"\n{stack.__name__}: {step} steps; {counts}; "
        f"worst error {error:.2e} in {mixer}; {len(compiled)} compilations; bytes allocated {first.allocated} "
        f"+{allocated}, reserved {first.reserved} +{reserved}, host {first.host} +{host}"
    )
    rare = [name for name in EVENTS if events[name] < traffic.least_events]
    rare += [name for name in CHECKS if events[name] < traffic.least_checks]
    slow = {choice.op for choice in choices if choice.op in HOPPER_OPS and choice.backend != "hopper"}
    findings = {
        f"{mixer} is off by {error:.2e} from a request's token {token}": error > TOLERANCE,
        "some logits are not finite": int(server.passes.bad_logits),
        f"too few {rare}": rare,
        f"{slow} did not run on hopper": ON_HOPPER and slow,
        f"compiled after warm-up: {compiled}": compiled,
        f"memory grew: {usages}": allocated or reserved or host > HOST_GROWTH,
    }
    return [finding for finding, found in findings.items() if found]


@pytest.mark.parametrize("stack", [Qwen, Kimi])
def test_soak(stack, monkeypatch):
    assert not soak(stack, LONG if DEVICE == "cuda" else SHORT, monkeypatch)


def copy_without_a_flush(patch):
    patch.setattr(plait, "replay_flush", lambda *arguments: None)


def commit_a_sibling(patch):
    commit = plait.delta_commit
    patch.setattr(
        plait,
        "delta_commit",
        lambda state, drafts, last, **options: commit(state, drafts, last.where(last < 2, last - 1), **options),
    )


def copy_a_page_too_few(patch):
    copy = Memory.copy
    patch.setattr(Memory, "copy", lambda self, slot, pages, new_slot, new: copy(self, slot, pages[:-1], new_slot, new))


def draft_blind_to_its_path(patch):
    patch.setattr(plait, "merge_attention", lambda outs, lses: (outs[0], lses[0]))


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (copy_without_a_flush, "the delta rule is off"),
        (commit_a_sibling, "the delta rule is off"),
        (draft_blind_to_its_path, "attention is off"),
        (copy_a_page_too_few, "not finite"),
    ],
)
def test_a_planted_fault_is_found(fault, finding, monkeypatch):
    fault(monkeypatch)
    assert finding in " ".join(soak(Qwen, SHORT, monkeypatch))
