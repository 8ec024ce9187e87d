"""One linear-attention layer on SGLang's real backend and dispatcher. Only the model runner around them is made up."""

from itertools import accumulate
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention.linear.fused_kda_conv_recurrent_verify import fused_kda_conv_gating_verify
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from tests.hosts.sglang.host import DTYPE
from tests.support import DEVICE, boundaries, ints

TRITON = LinearAttnKernelBackend.TRITON
HEADS = {"gdn": (2, 4), "kda": (3, 3)} if DEVICE == "cuda" else {"gdn": (1, 2), "kda": (1, 1)}


class Layer:
    """`model` is "qwen" (GDN), "kimi" (KDA) or "k3" (KDA with the bounded gate). Equal arguments give equal tensors."""

    def __init__(
        self, model, *, heads=None, dim=128, slots=6, ring=0, drafts=0, tree=False, raw_ring=False, dtype=DTYPE
    ):
        self.dtype = dtype
        self.kda, self.dim, self.drafts, self.tree = model != "qwen", dim, drafts, tree
        self.key_heads, self.heads = heads or HEADS["kda" if self.kda else "gdn"]
        self.channels = (2 * self.key_heads + self.heads) * dim
        self.gate_shape = (self.heads, dim) if self.kda else (self.heads,)
        self._generator = torch.Generator(DEVICE).manual_seed(0)
        weights = torch.float32 if self.kda else dtype
        self.layer = RadixLinearAttention(
            *(0, self.key_heads, self.key_heads, self.heads, dim, dim, dim),
            conv_weights=self.randn(self.channels, 4, dtype=weights) / 2,
            A_log=self.randn(*((1, 1, self.heads, 1) if self.kda else (self.heads,)), dtype=torch.float32) / 4 - 1,
            dt_bias=self.randn(*self.gate_shape, dtype=weights).flatten() - (8 if model == "k3" else 3),
            lower_bound=-5.0 if model == "k3" else None,
        )
        self.cache = self._cache(slots, ring, raw_ring)
        self.backend = self._backend(slots)

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, generator=self._generator, device=DEVICE).to(dtype or self.dtype)

    def _cache(self, slots, ring, raw_ring):
        def floats(*shape):
            return self.randn(*shape, dtype=torch.float32) / 8

        state, window = (self.heads, self.dim, self.dim), (3, self.channels) if self.kda else (self.channels, 3)
        fields = {"conv": [self.randn(slots, *window)], "temporal": floats(slots, *state)}
        values, keys = (slots, self.heads, ring, self.dim), (slots, self.key_heads, ring, self.dim)
        if ring:
            fields["replayssm_g"] = -floats(slots, self.heads, ring, *self.gate_shape[1:]).abs()
        if ring and raw_ring:
            fields |= {"replayssm_rawv": self.randn(*values), "replayssm_rawk": self.randn(*keys)}
            fields["replayssm_beta"] = floats(slots, self.heads, ring)
        elif ring:
            fields |= {"replayssm_d": floats(*values), "replayssm_k": floats(*keys)}
        if not self.drafts:
            return MambaPool.State(**fields)
        if self.kda or self.tree:
            windows = self.randn(slots, self.drafts, *window)
        else:  # a chain's windows overlap in memory
            windows = self.randn(slots, self.channels, self.drafts + 2).unfold(2, 3, 1).transpose(1, 2)
        snapshots = None if raw_ring else floats(slots, self.drafts, *state)
        return MambaPool.SpeculativeState(**fields, intermediate_ssm=snapshots, intermediate_conv_window=[windows])

    def _backend(self, slots):
        if self.kda:
            backend = object.__new__(kda_backend.KDAAttnBackend)
            backend.kernel_dispatcher = kda_backend.KDAKernelDispatcher(TRITON, TRITON, TRITON)
        else:
            backend = object.__new__(gdn_backend.GDNAttnBackend)
            backend.kernel_dispatcher = gdn_backend.GDNKernelDispatcher(TRITON, TRITON, TRITON)
        vars(backend).update(
            device=DEVICE,
            req_to_token_pool=SimpleNamespace(
                mamba2_layer_cache=lambda layer: self.cache, size=slots, mamba_pool=SimpleNamespace()
            ),
            verify_intermediate_state_indices=ints(range(slots)),
            accept_lens_pool=None,
            mis_metadata=None,
            _mamba_chunk_size=64,
            _fused_override_notice=None,
            _fused_chain_verify_fn=None,
            _use_strided_target_verify_qkv=bool(self.drafts),
        )
        return backend

    def fuse_verify(self):
        """As SGLANG_OPT_FUSED_KDA_VERIFY does."""
        self.backend._fused_chain_verify_fn = fused_kda_conv_gating_verify

    def circle_ring(self):
        """As --enable-linear-replayssm-spec does for GDN. Each ring has 3 records, which wrap around its end."""
        rows, pool = len(self.cache.temporal), self.backend.req_to_token_pool.mamba_pool
        pool.replayssm_spec_write_pos, pool.replayssm_cache_base = ints([3] * rows), ints([14] * rows)
        pool.replayssm_is_flush = ints([0] * rows, torch.int8)

    def fuse_decode(self, requests):
        """As Kimi K3 does, when it loads and before each step. Returns the norm's gate and weight."""
        weights = [part.T.contiguous() for part in self.layer.conv_weights.chunk(3)]
        gate, weight = self.randn(requests, self.heads * self.dim), self.randn(self.dim).float()
        bias = torch.zeros(self.channels, device=DEVICE)
        self.layer._k3_fused_decode_args = *weights, bias, self.layer.A_log.flatten(), weight, 1e-5
        self.layer._k3_onorm_gate = gate
        return gate, weight

    def pools(self):
        tensors = {name: x[0] if isinstance(x, list) else x for name, x in vars(self.cache).items()}
        return {name: x for name, x in tensors.items() if x is not None}

    def inputs(self, tokens, decode=False):
        """mixed_qkv, a and b, as the models pass them: the first and last are columns of wider projections."""
        mixed_qkv = self.randn(tokens, self.channels + self.heads * self.dim)[:, : self.channels]
        a, b = self.randn(tokens, *self.gate_shape), self.randn(tokens, 2 * self.heads)[:, : self.heads]
        if not self.kda:
            return mixed_qkv, a, b
        return mixed_qkv, a.flatten(1) if decode else a[None], b[None]

    def _step(self, forward, batch, metadata, inputs, **keywords):
        self.slots = metadata.mamba_cache_indices

        def step():
            self.backend.forward_metadata = metadata
            return forward(self.layer, batch, *inputs, **keywords)

        return step

    def prefill(self, lengths, slots, tracked=None, **keywords):
        """Odd requests continue a prefix. `tracked` has, for each request, a slot of the prefix cache, or None."""
        batch = SimpleNamespace(
            forward_mode=ForwardMode.EXTEND,
            extend_seq_lens=ints(lengths),
            extend_seq_lens_cpu=lengths,
            extend_prefix_lens=ints([64 * (request % 2) for request in range(len(lengths))]),
        )
        metadata = ForwardMetadata(
            query_start_loc=boundaries(lengths), mamba_cache_indices=ints(slots), logical_num_tokens=sum(lengths)
        )
        if tracked:
            self._track(batch, metadata, lengths, tracked)
        return self._step(self.backend.forward_extend, batch, metadata, self.inputs(sum(lengths)), **keywords)

    def _track(self, batch, metadata, lengths, tracked):
        batch.mamba_track_mask = ints([slot is not None for slot in tracked], torch.bool)
        batch.mamba_track_indices = ints([slot or 0 for slot in tracked], torch.int64)
        batch.mamba_track_seqlens = batch.extend_prefix_lens + batch.extend_seq_lens
        self.backend._has_cpu_prefill_track_metadata = lambda batch: False
        indices = self.backend._init_track_ssm_indices(metadata.mamba_cache_indices, batch)
        names = "chunk_idx", "ssm_h_src", "ssm_h_dst", "ssm_h_batch_src", "ssm_final_src", "ssm_final_dst"
        vars(metadata).update({f"track_{name}": x for name, x in zip(names, indices, strict=False)})
        ends = [end - length % 64 for end, length in zip(accumulate(lengths), lengths, strict=True)]
        windows = [[end - 3, end - 2, end - 1] for end, slot in zip(ends, tracked, strict=True) if slot is not None]
        metadata.has_mamba_track_mask, metadata.track_conv_indices = True, ints(windows, torch.int64)
        metadata.conv_states_mask_indices = batch.mamba_track_indices[batch.mamba_track_mask]

    def decode(self, slots, cursors=None, flush=None):
        """Slot -1 is a graph's padding, which comes last."""
        batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, batch_size=len(slots), mamba_track_mask=None)
        metadata = ForwardMetadata(
            query_start_loc=boundaries([int(slot >= 0) for slot in slots]),
            mamba_cache_indices=ints(slots),
            replayssm_write_pos=cursors and ints(cursors),
            replayssm_force_flush=flush and ints(flush),
        )
        return self._step(self.backend.forward_decode, batch, metadata, self.inputs(len(slots), decode=True))

    def verify(self, slots):
        """In a tree, drafts 1 and 2 follow draft 0, and the rest are a chain after draft 2."""
        count, requests = self.drafts, len(slots)
        spec_info = SimpleNamespace(draft_token_num=count, ragged_verify_layout=None)
        batch = SimpleNamespace(
            forward_mode=ForwardMode.TARGET_VERIFY, spec_info=spec_info, req_pool_indices=ints(range(requests))
        )
        metadata = ForwardMetadata(
            query_start_loc=boundaries([count * (slot >= 0) for slot in slots]), mamba_cache_indices=ints(slots)
        )
        if self.tree:
            metadata.retrieve_next_token = ints([[1, -1, *range(3, count), -1]] * requests)
            metadata.retrieve_next_sibling = ints([[-1, 2] + [-1] * (count - 2)] * requests)
            metadata.retrieve_parent_token = ints([[0] * count] * requests)
        mixed_qkv, a, b = self.inputs(requests * count)
        return self._step(self.backend.forward_extend, batch, metadata, (mixed_qkv.contiguous(), a, b))
