"""Continuous batching in miniature: requests wait for a slot and pages, are prefilled in pieces, decode and leave."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from plait.cli.demo.mixers import PAGE_SIZE, Batch, Decode, Memory, Prefill
from plait.cli.demo.stacks import VOCABULARY, Stack

SLOTS = 3
PAGES = 20
PREFILL_PIECE = 80
# (step of arrival, prompt tokens, new tokens). Prompts lie on both sides of a page, a chunk and a piece.
TRAFFIC = [(0, 70, 6), (0, 15, 4), (1, 130, 10), (2, 1, 7), (5, 97, 5), (7, 33, 9)]


@dataclass
class Request:
    arrival: int
    prompt_length: int
    final_length: int
    tokens: list[int]
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # a row for each token that has been through the stack

    @property
    def done(self) -> int:
        return sum(len(piece) for piece in self.logits)

    @property
    def pages_needed(self) -> int:
        return -(-self.final_length // PAGE_SIZE)


def _arrivals() -> list[Request]:
    generator = torch.Generator().manual_seed(0)
    return [
        Request(arrival, prompt, prompt + new, torch.randint(VOCABULARY, (prompt,), generator=generator).tolist())
        for arrival, prompt, new in TRAFFIC
    ]


def _batch(stack: Stack, requests: list[Request], lengths: list[int]) -> Batch:
    def ints(values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=stack.device)

    return Batch(
        cu_seqlens=ints([0, *accumulate(lengths)]),
        slots=ints([request.slot for request in requests]),
        page_table=ints([request.pages + [-1] * (PAGES - len(request.pages)) for request in requests]),
        past=ints([request.done for request in requests]),
        ring_cursor=ints([(request.done - request.prompt_length) % (stack.replay_ring or 1) for request in requests]),
        any_past=any(request.done for request in requests),
    )


def _advance(stack: Stack, ops: Any, memory: Memory, phase: type[Prefill | Decode], requests: list[Request]) -> None:
    """One forward pass. A request with no tokens left to read gains the likeliest next one."""
    pieces = [request.tokens[request.done :][:PREFILL_PIECE] for request in requests]
    lengths = [len(piece) for piece in pieces]
    mixers = phase(ops, memory, _batch(stack, requests, lengths))
    logits = stack.logits([token for piece in pieces for token in piece], mixers, torch.bfloat16)
    for request, rows in zip(requests, logits.split(lengths), strict=True):
        request.logits.append(rows)
        if request.done == len(request.tokens):
            request.tokens.append(int(rows[-1].argmax()))


def serve(stack: Stack, ops: Any) -> list[Request]:
    """Serves all the traffic with `ops`, which has plait's functions, and returns the finished requests."""
    memory, requests = Memory(stack, SLOTS, PAGES), _arrivals()
    free_slots, free_pages = list(range(SLOTS)), list(range(PAGES))
    waiting, running, step = list(requests), list[Request](), 0
    while waiting or running:
        while waiting and waiting[0].arrival <= step and free_slots and waiting[0].pages_needed <= len(free_pages):
            request = waiting.pop(0)
            request.slot, request.pages = free_slots.pop(), [free_pages.pop() for _ in range(request.pages_needed)]
            running.append(request)

        prefilling = [request for request in running if request.done < request.prompt_length]
        decoding = [request for request in running if request.done >= request.prompt_length]
        if prefilling:
            _advance(stack, ops, memory, Prefill, prefilling)
        if decoding:
            _advance(stack, ops, memory, Decode, decoding)

        for request in running:
            request.steps.append(step)
            if len(request.tokens) == request.final_length:
                memory.spoil(request.slot, request.pages)
                free_slots.append(request.slot)
                free_pages += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]
        step += 1
    return requests
