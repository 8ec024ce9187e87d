"""Random traffic on one stack. No choice depends on a result, so every device sees the same events."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import plait
from plait.cli.demo.memory import PAGE_SIZE, Memory
from plait.cli.demo.stacks import VOCABULARY
from tests.soak.passes import DRAFTS, Passes, path_to, stored
from tests.soak.stacks import LATENT, ROPE, LatentLayer
from tests.soak.taps import worst_error

EVENTS = (
    *("arrivals", "prefix copies", "cancellations", "cancellations in a prefill", "completions"),
    *("prefill chunks", "resumed chunks", "decodes", "chains", "trees", "rejections of all drafts"),
    *("ragged prefills", "padded decodes", "padded verifies", "dirty slots", "dirty pages"),
)
CHECKS = ("checked requests", "checked copies", "checked cancellations")


class Traffic(NamedTuple):
    steps: int
    slots: int
    longest: int  # tokens of a request
    prompt: int  # the mean tokens of a prompt, and of an answer
    answer: int
    prefill_rows: int
    prefill_tokens: int
    verify_rows: int
    sample_every: int  # so many new requests. Copies of a sampled one are sampled too
    cancelled: float  # the chance for each request and step
    least_events: int  # of each kind
    least_checks: int


@dataclass(eq=False)
class Request:
    slot: int
    tokens: list[int] = field(default_factory=list)  # that have been through the stack
    pages: list[int] = field(default_factory=list)
    record: list[torch.Tensor] | None = None  # of those tokens, if it is sampled
    copied: bool = False
    prompt_length: int = 0
    final_length: int = 0

    @property
    def prefilling(self):
        return len(self.tokens) < self.prompt_length


class Server:
    def __init__(self, make_stack, device, traffic):
        stack, self._twin = make_stack(device), make_stack(torch.device("cpu"))
        self._traffic, self._random = traffic, random.Random(0)
        pages = traffic.slots * traffic.longest // PAGE_SIZE
        self._memory = memory = Memory(stack, plait, traffic.slots, pages)
        if isinstance(stack.softmax, LatentLayer):  # two views of one cache
            memory.kv = stored(
                stack.softmax, memory.kv[0].new_full((pages, PAGE_SIZE, 1, LATENT + ROPE), math.nan), None
            )
        self.passes = Passes(stack, memory, traffic)
        self._free_slots, self._free_pages = list(range(traffic.slots)), list(range(pages))
        self._used_slots, self._used_pages, self._running = set(), set(), []
        self.events, self.worst = Counter(), (0.0, "nothing", 0)
        # A copy of each size, so that its kernels are compiled and the allocator has its blocks.
        for count in range(1, traffic.longest // PAGE_SIZE + 1):
            memory.copy(0, list(range(count)), 1, list(range(count, 2 * count)))
            memory.spoil(1, list(range(count)))

    @property
    def recorded_bytes(self):
        """What the host holds for the sampled requests that are running."""
        return sum({id(rows): rows.nbytes for request in self._running for rows in request.record or []}.values())

    def _chance(self, probability):
        return self._random.random() < probability

    def _length(self, mean):
        return 1 + int(self._random.expovariate(1 / mean))

    def _tokens(self, count):
        return self._random.choices(range(VOCABULARY), k=count)

    def _take(self, free, used, event):
        """One of those that were freed last."""
        taken = free.pop(-self._random.randint(1, min(len(free), 32)))
        self.events[event] += taken in used
        used.add(taken)
        return taken

    def _grow(self, request, tokens):
        while len(request.pages) * PAGE_SIZE < len(request.tokens) + tokens:
            request.pages.append(self._take(self._free_pages, self._used_pages, "dirty pages"))

    def _admit(self):
        traffic = self._traffic
        request = Request(self._take(self._free_slots, self._used_slots, "dirty slots"))
        self._memory.reset(request.slot)
        sources = [other for other in self._running if 0 < len(other.tokens) < traffic.longest // 2]
        if sources and self._chance(0.3):
            source = self._random.choice(sources)
            request.tokens, request.copied = list(source.tokens), True
            request.record = None if source.record is None else list(source.record)
            self._grow(request, 0)
            self._memory.copy(source.slot, source.pages[: len(request.pages)], request.slot, request.pages)
            self.events["prefix copies"] += 1
        else:
            request.record = None if self.events["arrivals"] % traffic.sample_every else []
            self.events["arrivals"] += 1
        room = traffic.longest - DRAFTS
        new = 0 if request.copied and self._chance(0.3) else self._length(traffic.prompt)  # a copy may decode at once
        request.prompt_length = min(len(request.tokens) + new, room - 1)
        request.final_length = min(request.prompt_length + self._length(traffic.answer), room)
        self._running.append(request)

    def _leave(self, request, cancelled):
        self._running.remove(request)
        self._memory.spoil(request.slot, request.pages)
        self._free_slots.append(request.slot)
        self._free_pages += request.pages
        if request.record:
            self.worst = max(self.worst, worst_error(self._twin, request.tokens, torch.cat(request.record)))
            self.events.update(dict(zip(CHECKS, (1, int(request.copied), int(cancelled)), strict=True)))
            self.events["checked tokens"] += len(request.tokens)

    def _extend(self, request, piece, record, start, path=None):
        """`piece` has the rows of `record` from `start` on. The request gains all its tokens, or those on a `path`."""
        path = list(range(len(piece))) if path is None else path
        request.tokens += [piece[at] for at in path]
        if request.record is not None and path:
            request.record.append(record[start : start + len(piece)].cpu()[path])

    def _keep(self, requests, pieces, record):
        start = 0
        for request, piece in zip(requests, pieces, strict=True):
            self._extend(request, piece, record, start)
            start += len(piece)

    def _prefill(self, waiting):
        requests, pieces, room = [], [], self._traffic.prefill_tokens
        for request in waiting[: self._traffic.prefill_rows]:
            if count := min(request.prompt_length - len(request.tokens), self._random.randint(1, room) if room else 0):
                self._grow(request, count)
                requests.append(request)
                pieces.append(self._tokens(count))
                room -= count
                self.events["prefill chunks"] += 1
                self.events["resumed chunks"] += bool(request.tokens)
        self.events["ragged prefills"] += len(set(map(len, pieces))) > 1
        self._keep(requests, pieces, self.passes.prefill(requests, pieces))

    def _decode(self, requests):
        pieces = [[token] for token in self._tokens(len(requests))]
        for request in requests:
            self._grow(request, 1)
        self.events["decodes"] += len(requests)
        self.events["padded decodes"] += len(requests) < self._traffic.slots
        self._keep(requests, pieces, self.passes.decode(requests, pieces))

    def _tree(self):
        chain = list(range(-1, DRAFTS - 1))
        tree = chain if self._chance(0.4) else [-1, *(self._random.randrange(draft) for draft in range(1, DRAFTS))]
        self.events["chains" if tree == chain else "trees"] += 1
        return tree

    def _verify(self, requests):
        """Returns a function that commits a random path of each."""
        pieces, trees = [self._tokens(DRAFTS) for _ in requests], [self._tree() for _ in requests]
        for request in requests:
            self._grow(request, DRAFTS)
        self.events["padded verifies"] += len(requests) < self._traffic.verify_rows
        record = self.passes.verify(requests, pieces, trees)

        def commit():
            paths = [path_to(tree, self._random.randrange(-1, DRAFTS)) for tree in trees]
            self.events["rejections of all drafts"] += paths.count([])
            self.passes.commit(paths)
            for number, (request, piece, path) in enumerate(zip(requests, pieces, paths, strict=True)):
                self._extend(request, piece, record, number * DRAFTS, path)

        return commit

    def step(self, number):
        # The load comes in waves, from nearly no requests to more than there are slots.
        load = 1.05 - math.cos(2 * math.pi * number / max(self._traffic.steps // 25, 10))
        for _ in range(4):
            if self._free_slots and self._chance(0.25 * load):
                self._admit()
        waiting = [request for request in self._running if request.prefilling]
        ready = [request for request in self._running if not request.prefilling]
        self._random.shuffle(ready)
        drafting = [request for request in ready if self._chance(0.3)][
            : self._random.randint(1, self._traffic.verify_rows)
        ]
        # Other requests' passes come between a verify and its commit.
        commit = self._verify(drafting) if drafting else None
        if waiting:
            self._prefill(waiting)
        if decoding := [request for request in ready if request not in drafting]:
            self._decode(decoding)
        if commit:
            commit()
        for request in list(self._running):
            if len(request.tokens) >= request.final_length:
                self.events["completions"] += 1
                self._leave(request, cancelled=False)
            elif self._chance(self._traffic.cancelled * (4 if request.prefilling else 1)):
                self.events["cancellations"] += 1
                self.events["cancellations in a prefill"] += request.prefilling
                self._leave(request, cancelled=True)

    def drain(self):
        while self._running:
            self._leave(self._running[0], cancelled=False)
