"""Compiles the Hopper kernels without a GPU. `python -m tests.core.offline_gluon [CASE...]` prints what ptxas says.

With `--warm-up` it prints what new lengths compile instead.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from triton.backends.nvidia.compiler import get_ptxas

import plait
from plait.core.checks import Dims
from plait.residual.checks import checked_call
from plait.residual.ops import MIX
from tests.core.offline import (
    compiled_later,
    decode_by_slot,
    delta_inputs,
    empty,
    fused_options,
    index,
    latent_decode,
    offline,
    residual,
    residual_spread,
    ring_of,
)
from tests.core.prologue import races_to_specialise

WHOLE, SPLIT = 512, 4096  # tokens


def prefill(kind, tokens=WHOLE, requests=2, heads=(2, 4), dtype=torch.bfloat16, states=False):
    key_heads, value_heads = heads
    channels, state = () if kind == "gdn" else (128,), (value_heads, 128, 128)
    shapes = [(key_heads, 128), (key_heads, 128), (value_heads, 128), (value_heads, *channels), (value_heads,)]
    bound = -5.0 if kind == "bounded kda" else None
    plait.delta_prefill(
        *(empty(tokens, *shape, dtype=dtype) for shape in shapes),
        torch.empty(3, *state),
        cu_seqlens=index(requests + 1),
        slots=index(requests),
        has_state=index(requests),
        gate=plait.Gate(torch.empty(value_heads), torch.empty(value_heads, *channels), bound),
        beta_gate="sigmoid",
        chunk_states=empty(10, *state, dtype=dtype) if states else None,
        snapshot=plait.Snapshot(torch.empty(requests, *state), index(requests)) if states else None,
    )


def step(kind, ring=False, fused=False, slots=True, pool_dtype=torch.float32, drafts=0, tree=False, requests=2):
    """A decode, or with `drafts` a verify and its commit."""
    tensors, options = delta_inputs(requests * max(drafts, 1), 128, 128, kind, torch.bfloat16)
    *tokens, pool = tensors
    tokens, pool = [x.unflatten(0, (requests, drafts)) if drafts else x for x in tokens], pool.to(pool_dtype)
    memory = {"slots": index(requests) if slots else None, "ring": ring_of(128, 128, kind) if ring else None}
    options |= memory | (fused_options(tokens[2], 128) if fused else {})
    if not drafts:
        plait.delta_decode(*tokens, pool, **options)
        return
    _, verified = plait.delta_verify(*tokens, pool, parents=index(requests, drafts) if tree else None, **options)
    plait.delta_commit(pool, verified, index(requests), conv_state=options["conv"].state if fused else None, **memory)


def paged(queries, page, dtype=torch.bfloat16, heads=16, requests=2, width=256, **options):
    q, cache = empty(requests, queries, heads, 256), empty(64, page, 2, 256, dtype=dtype)
    plait.paged_attention(q, cache, cache, index(requests, width), index(requests), causal=True, **options)


def dense_attention():
    plait.attention(empty(2, 2048, 8, 192), empty(2, 2048, 8, 192), empty(2, 2048, 8, 128), causal=True)


def chained_prefill():
    with plait.batch_invariant():
        paged(512, 16, torch.float8_e4m3fn, heads=12, width=1024, softcap=30.0, sinks=empty(12), return_lse=True)


def premixed_residual():
    prefix, addend, premixed, weight = empty(2, 7168), empty(2, 7168), empty(2, 7168), empty(7168)
    call = checked_call(Dims("offline"), prefix, empty(2, 8, 7168), weight, weight, nvb=7, eps=1e-6, addend=addend)
    MIX(call._replace(premixed=premixed, premixed_score=torch.empty(2), prefix_out=prefix))


# A kernel takes long to compile, so the rarer options share a case.
CASES = {
    "gdn, split": lambda: prefill("gdn", SPLIT),
    "gdn, fp16, states": lambda: prefill("gdn", dtype=torch.float16, states=True),
    "bounded kda, split": lambda: prefill("bounded kda", SPLIT),
    "unbounded kda": lambda: prefill("kda"),
    "bounded kda, fp16, states": lambda: prefill("bounded kda", dtype=torch.float16, states=True),
    "fused step, no slots": lambda: step("gdn", fused=True, slots=False),
    "bare step": lambda: step("gdn"),
    "bf16 step by slot": lambda: decode_by_slot(torch.bfloat16),
    "bf16 step on a ring": lambda: step("gdn", ring=True, pool_dtype=torch.bfloat16),
    "fused step on a ring": lambda: step("bounded kda", ring=True, fused=True),
    "chain, bf16, no slots": lambda: step("gdn", slots=False, pool_dtype=torch.bfloat16, drafts=4),
    "fused tree on a ring": lambda: step("kda", ring=True, fused=True, drafts=8, tree=True, requests=40),
    "dense attention": dense_attention,
    "chained prefill, fp8, every option": chained_prefill,
    "fp8 decode in segments": lambda: paged(1, 16, torch.float8_e4m3fn, num_splits=4),
    "latent decode": lambda: latent_decode(32, num_splits=None),
    "residual": lambda: residual(512),
    "premixed residual": premixed_residual,
    "residual spread": residual_spread,
}


@functools.cache
def assemble(kernel):
    """Triton drops ptxas's remarks, so the PTX is assembled once more to read them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx", "-o", "kernel.cubin"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def read_log(log):
    return {
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        # C7512 is one of ten remarks that give different causes for the same loss, so this goes by their words.
        "serialised": [line for line in log.splitlines() if re.search(r"wgmma.*seriali[sz]ed", line)],
    }


def usage_by_case(launched, labels):
    used = {}
    for label in labels or CASES:
        launched.clear()
        CASES[label]()
        used[label] = [
            {"name": kernel.name, "races": races_to_specialise(kernel.asm["ptx"]), **read_log(assemble(kernel))}
            for kernel in launched
        ]
    return used


def compiled_after_warm_up(launched):
    """Warms up on one batch of each kind, and then changes the lengths, the batch size and the head counts."""

    def warm_up():
        prefill("gdn", SPLIT)
        paged(1, 16, width=2)
        paged(512, 16, width=2)
        residual(3, 2048)

    def go_on(step):
        prefill("gdn", 1 + 5 * step**2, step % 17, [(2, 4), (1, 1), (16, 32)][step % 3])
        paged([1, 2, 3, 5 * step][step % 4], 16, requests=1 + step % 17, width=2 + 5 * step**2)
        residual(1 + 5 * step**2, 2048)

    return compiled_later(launched, warm_up, go_on)


if __name__ == "__main__":
    with offline("sm90", "hopper") as kernels, plait.batch_invariant(False):
        report = compiled_after_warm_up(kernels) if "--warm-up" in sys.argv else usage_by_case(kernels, sys.argv[1:])
    print(json.dumps(report, indent=1))
