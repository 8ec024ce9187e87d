"""Random ragged batches, served as docs/warmup.md says that an engine may. It shares no code with the rehearsal."""

import math
import random
from itertools import accumulate

import torch

import plait

SLOTS = 300


def spread(rng, most):
    """From 1 to `most`, evenly on a log scale."""
    return min(most, int(math.exp(rng.uniform(0, math.log(most + 1)))))


class Traffic:
    """`make` gives the activations. Every index is valid, so the kernels may really run."""

    def __init__(self, model, make, page_size=16, ring=0, drafts=0, kv_dtype=torch.bfloat16):
        self.model, self.rng, self.page_size, self.drafts = model, random.Random(0), page_size, drafts
        self.floats = lambda *shape: make(shape, dtype=torch.float32)
        self.halves = lambda *shape: make(shape, dtype=torch.bfloat16)
        linear, attention = model.linear, model.attention
        heads, channels, gates = linear.value_heads, sum(linear.widths), linear.gate_shape
        self.pool, self.history = self.floats(SLOTS, heads, 128, 128), self.halves(SLOTS, channels, 3)
        self.conv_weight, self.norm_weight = self.halves(channels, 4), self.halves(128)
        gate = plait.Gate(self.floats(heads), self.floats(math.prod(gates)), linear.lower_bound)
        self.gates = {"gate": gate, "beta_gate": "sigmoid"}
        records = [(heads, ring, 128), (linear.key_heads, ring, 128), (heads, ring, *gates[1:])]
        self.ring = [*(self.floats(SLOTS, *shape) for shape in records), self.ints([0] * SLOTS)] if ring else None
        self.pages = 40_000 // page_size + SLOTS
        if attention.latent:
            self.caches = self.halves(self.pages, page_size, 1, 576).to(kv_dtype).split([512, 64], -1)[::-1]
        else:
            self.caches = [self.halves(self.pages, page_size, attention.kv_heads, 256).to(kv_dtype) for _ in "kv"]
        self.scales = {"k_scale": self.floats(), "v_scale": self.floats()} if kv_dtype.itemsize == 1 else {}

    @staticmethod
    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    def linear(self, kind, rows, requests, cu_seqlens):
        shape, rng = self.model.linear, self.rng
        size = rng.choice([requests, rng.randint(requests, SLOTS), SLOTS])
        pool, conv = self.pool[:size], plait.Conv(self.conv_weight, self.history[:size])
        ring = self.ring and plait.ReplayRing(*(x[:size] for x in self.ring))
        slots, x = self.ints(rng.sample(range(size), requests)), self.halves(*rows, sum(shape.widths))
        norm = plait.Norm(self.halves(*rows, shape.value_heads, 128), self.norm_weight, 1e-5, shape.norm_activation)
        rest = self.halves(*rows, *shape.gate_shape), self.halves(*rows, shape.value_heads), pool

        def heads(qkv):
            return qkv.view(*rows, -1, 128).split([shape.key_heads, shape.key_heads, shape.value_heads], -2)

        if kind == "prefill":
            if ring:
                plait.replay_flush(pool, ring, slots)
                plait.replay_reset(ring, slots)
            batch = {"slots": slots, "cu_seqlens": cu_seqlens, "has_state": slots % 2 == 0}
            x = plait.causal_conv(x, conv.weight, None, conv.state, **batch)
            out = plait.delta_prefill(*heads(x), *rest, **batch, **self.gates)
            plait.gated_norm(out, norm.z, norm.weight, eps=norm.eps, activation=norm.activation)
            return
        options, moved = {"slots": slots, "ring": ring, "conv": conv, "norm": norm, **self.gates}, {}
        if kind == "decode":
            plait.delta_decode(*heads(x), *rest, **options)
        else:
            tree = self.ints([[rng.randrange(-1, draft) for draft in range(self.drafts)]] * requests)
            _, drafts = plait.delta_verify(*heads(x), *rest, parents=rng.choice([None, tree]), **options)
            moved = {"drafts": drafts, "last": self.ints([rng.randrange(-1, self.drafts) for _ in range(requests)])}
            plait.delta_commit(pool, *moved.values(), slots=slots, ring=ring, conv_state=conv.state)
        if ring:
            plait.replay_advance(ring, slots, **moved)

    def attention(self, rows, lengths, cu_seqlens):
        shape, requests = self.model.attention, len(lengths)
        most_past = self.rng.choice([0, spread(self.rng, 200_000 // requests)])
        past = [self.rng.randint(0, most_past) for _ in lengths]
        width = -(-(most_past + max(lengths)) // self.page_size)
        table = (torch.arange(requests * width, dtype=torch.int32) % self.pages).view(requests, width)
        if shape.latent and cu_seqlens is not None and not most_past:
            q, k, v = (self.halves(*rows, shape.heads, dim) for dim in (192, 192, 128))
            plait.attention(q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, causal=True)
            return
        if shape.latent:
            (qv, q), (v, k) = (self.halves(*rows, heads, 576).split([512, 64], -1) for heads in (shape.heads, 1))
        else:
            qv, q = None, self.halves(*rows, shape.heads, 256)
            k, v = self.halves(2, *rows, shape.kv_heads, 256)
        plait.append_kv(k, v, *self.caches, table, self.ints(past), cu_seqlens=cu_seqlens, **self.scales)
        ends = self.ints([sum(pair) for pair in zip(past, lengths, strict=True)])
        plait.paged_attention(q, *self.caches, table, ends, cu_seqlens_q=cu_seqlens, qv=qv, causal=True, **self.scales)

    def residuals(self, tokens):
        shape, rng = self.model.residuals, self.rng
        prefix, addend = self.halves(2, tokens, shape.hidden)
        bank, weights = self.halves(tokens, len(shape.writes), shape.hidden), self.halves(shape.reads, shape.hidden)
        if rng.random() < 0.02:
            reader = plait.ResidualBank(bank, weights, writes=shape.writes)
            for read in range(shape.reads):
                pending = None if read == 0 or read - 1 in shape.writes else addend
                reader.read(prefix, weights[0], addend=pending, prefix_out=prefix)
            return
        nvb = rng.randint(0, len(shape.writes))
        options = {"addend": rng.choice([None, addend]), "write_prefix": nvb < len(shape.writes) and rng.random() < 0.5}
        plait.attn_residual(prefix, bank, weights[1], weights[0], nvb=nvb, prefix_out=prefix, **options)

    def step(self):
        rng = self.rng
        kind = rng.choice(["prefill", "prefill", "decode"] + ["verify"] * bool(self.drafts))
        requests = spread(rng, SLOTS)
        if kind == "prefill":
            longest = spread(rng, 16_384 // requests)
            lengths = [rng.choice([1, longest, rng.randint(1, longest)]) for _ in range(requests)]
            rows, cu_seqlens = (sum(lengths),), self.ints([0, *accumulate(lengths)])
        else:
            lengths = [1 if kind == "decode" else self.drafts] * requests
            rows, cu_seqlens = (requests, lengths[0]), None
        self.linear(kind, rows[:1] if kind == "decode" else rows, requests, cu_seqlens)
        self.attention(rows, lengths, cu_seqlens)
        if self.model.residuals:
            self.residuals(sum(lengths))
