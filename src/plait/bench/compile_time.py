"""How long one model's kernels take to compile from an empty Triton cache. Run as a module, it is the timed process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import plait
from plait.bench.families.base import Random
from plait.bench.families.prefill import LOWER_BOUND
from plait.bench.families.step import CONV_WIDTH
from plait.bench.results import CompileTime
from plait.bench.runner import summarize

PAGE_SIZE = 16


@dataclass(frozen=True)
class Model:
    rule: Literal["gdn", "kda"]
    key_heads: int
    value_heads: int
    attention: tuple[int, int, int, int]  # heads, KV heads, head size and value head size
    residual_hidden: int = 0  # 0 without attention residuals
    bank_rows: int = 8
    dim: int = 128
    # Kernels choose their tiles by the size of the batch, so small and large ones are both served.
    prefills: tuple[tuple[int, ...], ...] = ((37,), (512,), (8192,), (1300, 547, 2048, 963, 271, 3063))
    decodes: tuple[tuple[int, int], ...] = ((1, 8192), (8, 1024), (64, 1024), (256, 256))  # requests, and keys of each


MODELS = {
    "Qwen3.5-35B-A3B": Model("gdn", 16, 32, (16, 2, 256, 256)),
    "Kimi K3, one of 8 ranks": Model("kda", 12, 12, (12, 12, 192, 128), residual_hidden=7168),
}


def _delta_layer(model: Model, random: Random, requests: int, tokens: int, cu_seqlens: Tensor | None) -> Tensor:
    heads, dim, kda = model.value_heads, model.dim, model.rule == "kda"
    widths, slots = [model.key_heads, model.key_heads, heads], random.permutation(requests)
    channels = sum(widths) * dim
    history = random.normal(requests, channels, CONV_WIDTH - 1)
    x, weight = random.normal(tokens, channels), random.normal(channels, CONV_WIDTH)
    g = random.normal(tokens, heads, dim) if kda else random.normal(tokens, heads)
    gate = plait.Gate(random.uniform(heads), random.uniform(*g.shape[1:]), LOWER_BOUND if kda else None)
    rest = g, random.normal(tokens, heads), random.normal(requests, heads, dim, dim, dtype=torch.float32)
    norm = plait.Norm(random.normal(tokens, heads, dim), random.normal(dim), activation="sigmoid" if kda else "silu")
    if cu_seqlens is None:
        q, k, v = x.view(tokens, -1, dim).split(widths, 1)
        conv = plait.Conv(weight, history)
        return plait.delta_decode(q, k, v, *rest, slots=slots, gate=gate, beta_gate="sigmoid", conv=conv, norm=norm)
    qkv = plait.causal_conv(x, weight, None, history, cu_seqlens=cu_seqlens, slots=slots, has_state=slots > 0)
    q, k, v = qkv.view(tokens, -1, dim).split(widths, 1)
    out = plait.delta_prefill(
        q, k, v, *rest, cu_seqlens=cu_seqlens, slots=slots, has_state=slots > 0, gate=gate, beta_gate="sigmoid"
    )
    return plait.gated_norm(out, norm.z, norm.weight, activation=norm.activation)


def _attention_layer(model: Model, random: Random, new: Tensor, past: int, cu_seqlens: Tensor | None) -> Tensor:
    (heads, kv_heads, dim, value_dim), requests = model.attention, len(new)
    pages = requests * -(-(past + int(new.max())) // PAGE_SIZE)
    table = random.permutation(pages).view(requests, -1)
    k_cache, v_cache = (random.normal(pages, PAGE_SIZE, kv_heads, size) for size in (dim, value_dim))
    rows = (requests, 1) if cu_seqlens is None else (int(new.sum()),)
    q, k, v = (random.normal(*rows, *shape) for shape in ((heads, dim), (kv_heads, dim), (kv_heads, value_dim)))
    plait.append_kv(k, v, k_cache, v_cache, table, torch.full_like(new, past), cu_seqlens=cu_seqlens)
    return plait.paged_attention(q, k_cache, v_cache, table, past + new, cu_seqlens_q=cu_seqlens, causal=True)[0]


def _residual_reads(model: Model, random: Random, tokens: int) -> Iterator[Tensor]:
    """Every count of rows: with nothing to add, after a sublayer, and at the start of a block."""
    prefix, addend, summed = (random.normal(tokens, model.residual_hidden) for _ in range(3))
    bank = random.normal(tokens, model.bank_rows, model.residual_hidden)
    inputs = prefix, bank, random.normal(model.residual_hidden) * 0.02, random.normal(model.residual_hidden)
    yield plait.attn_residual(*inputs, nvb=0, write_prefix=True)
    for nvb in range(1, model.bank_rows + 1):
        yield plait.attn_residual(*inputs, nvb=nvb)
        yield plait.attn_residual(*inputs, nvb=nvb, addend=addend, prefix_out=summed)
        if nvb < model.bank_rows:
            yield plait.attn_residual(*inputs, nvb=nvb, addend=addend, write_prefix=True)


def serve(model: Model, device: str) -> Iterator[Tensor]:
    """Calls every op that the model needs for each of its prefills and decode steps, and yields outputs."""
    random = Random(device)
    steps = [(lengths, 0) for lengths in model.prefills] + [((1,) * batch, keys - 1) for batch, keys in model.decodes]
    for lengths, past in steps:
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        cu_seqlens = None if past else bounds
        yield _delta_layer(model, random, len(lengths), sum(lengths), cu_seqlens)
        yield _attention_layer(model, random, bounds.diff(), past, cu_seqlens)
        if model.residual_hidden:
            yield from _residual_reads(model, random, sum(lengths))


def time_compile(model: Model, device: str) -> CompileTime:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __name__, json.dumps(asdict(model)), device]
        done = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, capture_output=True, text=True)
        if done.returncode:
            return CompileTime("failed", message=summarize(" ".join(done.stderr.splitlines()[-3:])))
        kernels = sum(path.suffix in (".cubin", ".hsaco") for path in Path(cache).rglob("*"))
    return CompileTime("ok", float(done.stdout.split()[-1]), kernels)


def _main(model: str, device: str) -> None:
    torch.ones(1, device=device).item()  # starting the device is no part of compiling
    start = time.perf_counter()
    if not all(out.isfinite().all() for out in serve(Model(**json.loads(model)), device)):
        sys.exit("an output has NaN or infinity")
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _main(*sys.argv[1:])
