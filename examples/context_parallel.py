"""Prefills a packed batch through a small hybrid stack with its tokens spread over ranks, and checks it on one device.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses NCCL if each rank has a GPU. Otherwise it uses Gloo, and the ranks share the GPUs or run on the CPU.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import plait
import plait.distributed
from plait.distributed import Sharding

HIDDEN, HEADS, DIM, CONV_WIDTH = 128, 2, 64, 4
LENGTHS = [700, 5, 0, 190]  # of the prompts
SLOTS = [2, 0, 4, 3]  # where each keeps its states
HAS_STATE = [True, False, False, False]  # the first continues from an earlier prefill


class Mixers(NamedTuple):
    """The three calls that look beyond a token. Nothing else in a model changes when it is spread over ranks."""

    conv: Callable[..., Tensor]
    delta: Callable[..., Tensor]
    attention: Callable[..., Tensor]


def across_ranks(sharding: Sharding, **batch: Tensor) -> Mixers:
    return Mixers(
        partial(plait.distributed.causal_conv, sharding=sharding, **batch),
        partial(plait.distributed.delta_prefill, sharding=sharding, **batch),
        partial(plait.distributed.ring_attention, sharding=sharding, causal=True),
    )


def on_one_device(cu_seqlens: Tensor, **batch: Tensor) -> Mixers:
    return Mixers(
        partial(plait.causal_conv, cu_seqlens=cu_seqlens, **batch),
        partial(plait.delta_prefill, cu_seqlens=cu_seqlens, **batch),
        partial(plait.attention, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, causal=True),
    )


class DeltaLayer(nn.Module):
    """A convolution, the delta rule and a gated norm. The gate has an entry for each head (GDN) or channel (KDA)."""

    def __init__(self, *gate_shape: int) -> None:
        super().__init__()
        self.qkv, self.z = nn.Linear(HIDDEN, 3 * HEADS * DIM), nn.Linear(HIDDEN, HEADS * DIM)
        self.g, self.beta = nn.Linear(HIDDEN, torch.Size(gate_shape).numel()), nn.Linear(HIDDEN, HEADS)
        self.conv_weight = nn.Parameter(torch.randn(3 * HEADS * DIM, CONV_WIDTH) / 2)
        self.dt_bias = nn.Parameter(torch.full(gate_shape, -6.0))  # slow decay, so that states outlast a shard
        self.norm_weight, self.out = nn.Parameter(torch.ones(DIM)), nn.Linear(HEADS * DIM, HIDDEN)
        self.register_buffer("conv_pool", torch.randn(5, 3 * HEADS * DIM, CONV_WIDTH - 1))
        self.register_buffer("pool", torch.randn(5, HEADS, DIM, DIM) / DIM)

    def forward(self, x: Tensor, mixers: Mixers) -> Tensor:
        qkv = mixers.conv(self.qkv(x), self.conv_weight, state=self.conv_pool)
        q, k, v = qkv.unflatten(1, (3, HEADS, DIM)).unbind(1)
        g, gate = self.g(x).unflatten(1, self.dt_bias.shape), plait.Gate(None, self.dt_bias)
        mixed = mixers.delta(q, k, v, g, self.beta(x), self.pool, gate=gate, beta_gate="sigmoid")
        return self.out(plait.gated_norm(mixed, self.z(x).view_as(mixed), self.norm_weight).flatten(1))


class AttentionLayer(nn.Module):
    """It has no rotary, as in Kimi. One with it would take its positions from `sharding.positions(device)`."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HEADS * DIM), nn.Linear(HEADS * DIM, HIDDEN)

    def forward(self, x: Tensor, mixers: Mixers) -> Tensor:
        return self.out(mixers.attention(*self.qkv(x).unflatten(1, (3, HEADS, DIM)).unbind(1)).flatten(1))


class Stack(nn.Module):
    """Joined by attention residuals: each layer reads a mix of the embedding and of all the layers before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([DeltaLayer(HEADS), DeltaLayer(HEADS, DIM), AttentionLayer()])
        self.score_weights = nn.Parameter(torch.randn(len(self.layers) + 1, HIDDEN) / HIDDEN**0.5)
        self.norm_weight = nn.Parameter(torch.ones(HIDDEN))

    def forward(self, x: Tensor, mixers: Mixers) -> Tensor:
        bank = x.new_empty(len(x), len(self.layers), HIDDEN)
        for depth, layer in enumerate(self.layers):
            weights = self.score_weights[depth], self.norm_weight
            x = layer(plait.attn_residual(x, bank, *weights, nvb=depth, write_prefix=True), mixers)
        return plait.attn_residual(x, bank, self.score_weights[-1], self.norm_weight, nvb=len(self.layers))


@torch.inference_mode()
def compare(sharding: Sharding, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The relative errors of the output, and of this rank's pools, against a prefill on one device."""
    batch = {"slots": torch.tensor(SLOTS, device=device), "has_state": torch.tensor(HAS_STATE, device=device)}
    cu_seqlens = torch.tensor([0, *accumulate(sharding.lengths)], device=device)

    def start() -> tuple[Stack, Tensor]:
        torch.manual_seed(0)  # stands for loading the same weights and prompts on every rank
        return Stack().to(device, dtype), torch.randn(sum(sharding.lengths), HIDDEN).to(device, dtype)

    stack, x = start()
    out = sharding.unshard(stack(sharding.shard(x), across_ranks(sharding, **batch)))
    results = {"output": out, **dict(stack.named_buffers())}

    stack, x = start()
    expected = {"output": stack(x, on_one_device(cu_seqlens, **batch)), **dict(stack.named_buffers())}
    return {name: ((results[name] - x).float().norm() / x.float().norm()).item() for name, x in expected.items()}


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Run this under torchrun: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

    sharding = Sharding(LENGTHS, layout="zigzag")
    dtype, tolerance = (torch.bfloat16, 5e-2) if gpus else (torch.float32, 1e-4)
    errors = compare(sharding, device, dtype)
    matches = all(error <= tolerance for error in errors.values())
    verdict = "matches one device" if matches else f"differs from one device: {errors}"
    held = f"{sharding.sizes[sharding.rank]} of {sum(LENGTHS)} tokens on {device}, over {dist.get_backend()}"
    print(f"rank {sharding.rank}, with {held}, {verdict} (output error {errors['output']:.1e})\n", end="")

    dist.barrier()  # or a rank could leave while another still reads its last message
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
