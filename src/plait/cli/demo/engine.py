"""Continuous batching in miniature: requests wait for a slot and pages, are prefilled in pieces, decode and leave."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from plait.cli.demo.drafts import BRANCHES, DEPTH, PARENTS, accept, path_to, propose
from plait.cli.demo.memory import PAGE_SIZE, Memory
from plait.cli.demo.mixers import Batch, Decode, Prefill, Verify
from plait.cli.demo.stacks import VOCABULARY, Stack

SLOTS = 3
PAGES = 20
PREFILL_PIECE = 80
# (step of arrival, prompt tokens, new tokens). Prompts lie on both sides of a page, a chunk and a piece.
TRAFFIC = [(0, 70, 6), (0, 15, 4), (1, 130, 10), (2, 1, 7), (5, 97, 5), (7, 33, 9)]
SPECULATIVE_TRAFFIC = [(0, 13, 16), (1, 2, 12), (3, 5, 9), (4, 19, 12)]
FORK = 2  # this speculative request's prompt follows all that request 0 has read by then, as from a prefix cache


@dataclass(eq=False)
class Request:
    arrival: int
    prompt_length: int
    final_length: int
    tokens: list[int]
    source: "Request | None" = None  # the request whose slot it starts from
    cached: int = 0  # how many tokens that saved
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # a row for each token that has been through the stack
    accepted: list[int] = field(default_factory=list)  # how many drafts, in each speculative step

    @property
    def done(self) -> int:
        return sum(len(piece) for piece in self.logits)

    @property
    def pages_needed(self) -> int:
        return -(-self.final_length // PAGE_SIZE) + (self.source.pages_needed if self.source else 0)


def _arrivals(stack: Stack) -> list[Request]:
    generator = torch.Generator().manual_seed(0)
    requests = [
        Request(arrival, prompt, prompt + new, torch.randint(VOCABULARY, (prompt,), generator=generator).tolist())
        for arrival, prompt, new in (SPECULATIVE_TRAFFIC if stack.speculates else TRAFFIC)
    ]
    if stack.speculates:
        requests[FORK].source = requests[0]
    return requests


def _fork(memory: Memory, source: Request, request: Request) -> None:
    memory.copy(source.slot, source.pages, request.slot, request.pages)
    request.cached, request.logits = source.done, list(source.logits)
    request.tokens[:0] = source.tokens[: source.done]
    request.prompt_length += source.done
    request.final_length += source.done


def _batch(memory: Memory, requests: list[Request], lengths: list[int]) -> Batch:
    return Batch(
        cu_seqlens=memory.ints([0, *accumulate(lengths)]),
        slots=memory.ints([request.slot for request in requests]),
        page_table=memory.ints([request.pages + [-1] * (PAGES - len(request.pages)) for request in requests]),
        past=memory.ints([request.done for request in requests]),
        any_past=any(request.done for request in requests),
    )


def _advance(stack: Stack, ops: Any, memory: Memory, phase: type[Prefill | Decode], requests: list[Request]) -> None:
    """One forward pass. A request with no tokens left to read gains the likeliest next one."""
    pieces = [request.tokens[request.done :][:PREFILL_PIECE] for request in requests]
    lengths = [len(piece) for piece in pieces]
    batch = _batch(memory, requests, lengths)
    logits = stack.logits([token for piece in pieces for token in piece], phase(ops, memory, batch), torch.bfloat16)
    if phase is Decode:
        memory.advance(batch.slots)
    for request, rows in zip(requests, logits.split(lengths), strict=True):
        request.logits.append(rows)
        if request.done == len(request.tokens):
            request.tokens.append(int(rows[-1].argmax()))


def _speculate(stack: Stack, ops: Any, memory: Memory, requests: list[Request]) -> None:
    """One forward pass over a tree for each request, which gains a token for each draft on its accepted path."""
    # Each request aims at every count in turn. At 0 its step is dropped, as when a scheduler retracts it.
    aims = [DEPTH - len(request.accepted) % (DEPTH + 1) for request in requests]
    trees = [
        propose(stack, request.tokens, max(aim - 1, 0), (aim + request.slot) % len(BRANCHES))
        for request, aim in zip(requests, aims, strict=True)
    ]
    batch = _batch(memory, requests, [len(PARENTS)] * len(requests))
    mixers, paths = Verify(ops, memory, batch, [path_to(draft) for draft in range(len(PARENTS))]), []
    logits = stack.logits([token for tree in trees for token in tree], mixers, torch.bfloat16)
    for request, aim, tree, rows in zip(requests, aims, trees, logits.split(len(PARENTS)), strict=True):
        likeliest = rows.argmax(1).tolist()
        path = accept(tree, likeliest)[: request.final_length - len(request.tokens)] if aim else []
        request.logits.append(rows[path])
        request.tokens += [likeliest[draft] for draft in path]
        request.accepted.append(len(path))
        paths.append(path)
    mixers.commit(paths)


def serve(stack: Stack, ops: Any) -> list[Request]:
    """Serves all the traffic with `ops`, which has plait's functions, and returns the finished requests."""
    memory, requests = Memory(stack, ops, SLOTS, PAGES), _arrivals(stack)
    free_slots, free_pages = list(range(SLOTS)), list(range(PAGES))
    waiting, running, step = list(requests), list[Request](), 0
    while waiting or running:
        while waiting and waiting[0].arrival <= step and free_slots and waiting[0].pages_needed <= len(free_pages):
            request = waiting.pop(0)
            request.slot, request.pages = free_slots.pop(), [free_pages.pop() for _ in range(request.pages_needed)]
            memory.reset(request.slot)
            if request.source is not None and request.source in running:
                _fork(memory, request.source, request)
            running.append(request)

        prefilling = [request for request in running if request.done < request.prompt_length]
        decoding = [request for request in running if request.done >= request.prompt_length]
        if prefilling:
            _advance(stack, ops, memory, Prefill, prefilling)
        if decoding and stack.speculates:
            _speculate(stack, ops, memory, decoding)
        elif decoding:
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
