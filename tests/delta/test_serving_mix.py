"""A seeded mix of all that a server does, on one pool full of NaN.

Every output must be that of the plain float64 layer over the request's own tokens, from nothing.
"""

import random

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases, draft_cases
from tests.delta.cases import NAN
from tests.delta.draft_cases import PER_TOKEN
from tests.support import DEVICE, TOLERANCE, assert_close, boundaries, ints

SLOTS, DRAFTS = 5, 5


class Server:
    """`histories` has the tokens and outputs of the request in each slot that has one."""

    def __init__(self, rule, dtype, records, seed):
        self.rule, self.dtype, self.random, self.histories = rule, dtype, random.Random(seed), {}
        layer = cases.with_conv(cases.tokens(rule, 0, dtype=dtype) | {"state": cases.pool(SLOTS)})
        # A smaller eps would magnify the outputs that nearly cancel, which a prefill's three ops round between them.
        self.layer = cases.with_norm(layer, eps=1e-3)
        self.ring = cases.with_ring(self.layer | {"slots": ints([])}, records, [])["ring"] if records else None
        for slot in range(SLOTS):
            self.spoil(slot)

    def spoil(self, slot):
        self.layer["state"][slot] = self.layer["conv"].state[slot] = NAN
        if self.ring is not None:
            self.ring.d[slot] = self.ring.k[slot] = self.ring.g[slot] = NAN
            self.ring.cursor[slot] = self.random.choice([-3, 1, 2, 99])

    def new_tokens(self, *axes):
        drawn = cases.named_tensors(cases.with_norm(cases.tokens(self.rule, *axes, dtype=self.dtype)))
        return {name: drawn[name] for name in PER_TOKEN}

    def expected(self, history):
        """The outputs of all the tokens, and the state after them."""
        case = cases.map_tensors(
            lambda x: x.cpu(), cases.replaced(self.layer, {name: x[None] for name, x in history.items()})
        )
        zeros = {"state": case["state"][:1], "conv.state": case["conv"].state[:1]}
        case = cases.replaced(case, {name: torch.zeros_like(x, dtype=torch.float64) for name, x in zeros.items()})
        return cases.three_ops(reference, case)[0], case["state"][0]

    def follow(self, slot, tokens, index, out):
        """Checks the request in `slot` with the tokens at `index` as its next. Returns the history with them."""
        tokens = tokens | {"out": out}
        past = self.histories.get(slot, {name: x[index][:0] for name, x in tokens.items()})
        history = {name: torch.cat([past[name], x[index]]) for name, x in tokens.items()}
        assert_close(history["out"], self.expected(history)[0])
        return history

    def some_running(self):
        return self.random.sample(sorted(self.histories), self.random.randint(1, min(3, len(self.histories))))

    def running_batch(self):
        """The slots of a batch, which may have padding, and its options."""
        slots = self.some_running()
        if self.random.random() < 0.3:
            slots.insert(self.random.randrange(len(slots) + 1), -1)
        forced = ints([self.random.random() < 0.15 for _ in slots])
        return slots, {"slots": ints(slots), "ring": self.ring and self.ring._replace(flush=forced)}

    def claim(self):
        """A slot for a new owner, taken from a request if none is free."""
        if len(self.histories) == SLOTS:
            self.finish()
        slot = self.random.choice([slot for slot in range(SLOTS) if slot not in self.histories])
        if self.ring is not None:
            plait.replay_reset(self.ring, ints([slot]))
        return slot

    def finish(self):
        if len(self.histories) > 1:
            slot = self.random.choice(sorted(self.histories))
            del self.histories[slot]
            self.spoil(slot)

    def flush(self, slots=None):
        slots = self.some_running() if slots is None else slots
        if self.ring is not None:
            plait.replay_flush(self.layer["state"], self.ring, ints(slots))
            plait.replay_reset(self.ring, ints(slots))
        for slot in slots:
            assert_close(self.layer["state"][slot], self.expected(self.histories[slot])[1], TOLERANCE[self.dtype])

    def copy(self):
        target = self.claim()
        source = self.some_running()[0]
        self.flush([source])
        for pool in (self.layer["state"], self.layer["conv"].state):
            pool[target] = pool[source]
        self.histories[target] = self.histories[source]

    def prefill(self):
        """A new request, beside more of the prompt of a running one."""
        slots = [self.claim(), *(self.some_running()[:1] if self.histories else [])]
        self.flush(slots[1:])
        lengths = [self.random.randint(6, 12) for _ in slots]  # in bf16, fewer outputs may all be sums that cancel
        tokens, bounds = self.new_tokens(sum(lengths)), boundaries(lengths)
        batch = {
            "cu_seqlens": bounds,
            "slots": ints(slots),
            "has_state": ints([slot in self.histories for slot in slots], torch.bool),
        }
        out = cases.three_ops(plait, cases.replaced(self.layer, tokens) | batch)
        for request, slot in enumerate(slots):
            self.histories[slot] = self.follow(slot, tokens, slice(*bounds[request : request + 2].tolist()), out)

    def decode(self):
        slots, options = self.running_batch()
        tokens = self.new_tokens(len(slots))
        out = plait.delta_decode(**cases.replaced(self.layer, tokens) | options)
        if self.ring is not None:
            plait.replay_advance(options["ring"], options["slots"])
        for request, slot in enumerate(slots):
            if slot >= 0:
                self.histories[slot] = self.follow(slot, tokens, [request], out)

    def speculate(self):
        slots, options = self.running_batch()
        # Parents are recent, so that some paths are longer than a ring or the convolution.
        parents = [[self.random.randrange(max(-1, t - 2), t) for t in range(DRAFTS)] for _ in slots]
        last, tokens = [self.random.randrange(-1, DRAFTS) for _ in slots], self.new_tokens(len(slots), DRAFTS)
        case = cases.replaced(self.layer, tokens) | options | {"parents": ints(parents), "last": ints(last)}
        out, _ = draft_cases.speculate(**case)
        for request, slot in enumerate(slots):
            if slot < 0:
                continue
            paths, after = {-1: []}, {-1: self.histories[slot]}
            for draft, parent in enumerate(parents[request]):
                paths[draft] = [*paths[parent], draft]
                after[draft] = self.follow(slot, tokens, (request, paths[draft]), out)
            self.histories[slot] = after[last[request]]


@pytest.mark.gluon_too(dtype=[torch.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "records"),
    [(torch.float32, 4), (torch.float32, 0), (torch.bfloat16, 4)],
    ids=["fp32 ring", "fp32", "bf16 ring"],
)
@pytest.mark.parametrize(("rule", "order"), [("gdn softplus", 0), ("kda bounded", 1)])
def test_every_request_follows_its_own_tokens(rule, order, dtype, records, backend):
    server = Server(rule, dtype, records, order)
    cycle = [server.decode] * 5 + [server.speculate] * 3 + [server.prefill, server.flush, server.copy, server.finish]
    actions = cycle * (2 if (DEVICE, backend) == ("cpu", "triton") else 8)  # the interpreter is slow
    server.random.shuffle(actions)
    for action in [server.prefill, server.prefill, *actions]:
        action()
    server.flush(sorted(server.histories))
    for slot in set(range(SLOTS)) - set(server.histories):
        assert server.layer["state"][slot].isnan().all(), "a free slot was written"
