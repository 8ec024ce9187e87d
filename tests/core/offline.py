"""Compiles the Triton kernels for a GPU that is not here. `python -m tests.core.offline TARGET` prints what they use.

With `--warm-up` it prints what new lengths compile instead.

A stand-in driver lets the ordinary host code run on CPU tensors, up to and including Triton's shared-memory check.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import plait
from plait.compat import sglang
from plait.core.checks import Dims
from plait.core.portable.launch import describe
from plait.core.portable.views import View, fetch, loose_view, store, view
from plait.core.shortcut import forget_shortcuts
from plait.residual.checks import checked_call
from plait.residual.ops import MIX
from plait.softmax.rotary import Rotary, rotate
from tests.core.pipelines import overwrites_an_operand

TARGETS = {  # each with the shared memory that one block may use
    "sm80": (GPUTarget("cuda", 80, 32), 166912),
    "sm89": (GPUTarget("cuda", 89, 32), 101376),
    "sm90": (GPUTarget("cuda", 90, 32), 232448),
    "sm100": (GPUTarget("cuda", 100, 32), 232448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65536),
}


def stand_in_driver(name):
    target, shared = TARGETS[name]
    return SimpleNamespace(
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared, "multiprocessor_count": 132},
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
        get_current_device=lambda: name,  # Triton keys its caches by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: lambda *arguments: None,
    )


@contextlib.contextmanager
def offline(name, backend="triton"):
    """Yields the list of kernels launched inside the block, less those of shortcuts. None of them runs."""
    launched, run = [], triton.runtime.JITFunction.run

    def record(*arguments, **options):
        launched.append(run(*arguments, **options))
        return launched[-1]

    triton.runtime.driver.set_active(stand_in_driver(name))
    describe.cache_clear()
    forget_shortcuts()
    with (
        mock.patch.object(triton.runtime.JITFunction, "run", record),
        mock.patch("triton.next_power_of_2", lambda n: 1 << (n - 1).bit_length()),  # as SGLang does
        mock.patch("plait.core.op.why_not_triton", return_value=None),
        mock.patch("plait.core.op.why_not_hopper", return_value=None),
        mock.patch("plait.core.op.untested_triton", return_value=None),
        mock.patch("plait.core.op.reads_values", return_value=False),
        plait.use_backend(backend),
    ):
        yield launched


class Unbuilt:
    """Stands for a kernel that Triton has decided to compile, where only that decision matters."""

    function = packed_metadata = None
    metadata = SimpleNamespace(target=SimpleNamespace(backend=None))  # so that no call takes a shortcut

    def __init__(self, source, **settings):
        self.name, self.run, self.launch_metadata = source.name, mock.Mock(), mock.Mock()


def compiled_later(launched, warm_up, go_on):
    with mock.patch("triton.compiler.compile", Unbuilt):
        warm_up()
        warm = set(launched)
        launched.clear()
        for step in range(32):
            go_on(step)
    return {"launches": len(launched), "new": sorted({kernel.name for kernel in launched if kernel not in warm})}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def index(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention(dim, value_dim, tokens, dtype=torch.bfloat16, page=None, **options):
    q, keys = empty(tokens, 8, dim, dtype=dtype), (64, page) if page else (4096,)
    k, v = empty(*keys, 2, dim, dtype=dtype), empty(*keys, 2, value_dim, dtype=dtype)
    if page:
        plait.paged_attention(q, k, v, index(2, 64), index(2), cu_seqlens_q=index(3), causal=True, **options)
    else:
        plait.attention(q, k, v, cu_seqlens_q=index(3), cu_seqlens_k=index(3), causal=True, **options)


def delta_inputs(tokens, key_dim, value_dim, kind, dtype):
    channels = () if kind == "gdn" else (key_dim,)
    gate = plait.Gate(torch.empty(4), torch.empty(4, *channels), -5.0 if kind == "bounded kda" else None)
    shapes = [(2, key_dim), (2, key_dim), (4, value_dim), (4, *channels), (4,)]
    tensors = [empty(tokens, *shape, dtype=dtype) for shape in shapes]
    return [*tensors, torch.empty(3, 4, value_dim, key_dim)], {"gate": gate, "beta_gate": "sigmoid", "slots": index(2)}


def prefill(key_dim, value_dim, kind, dtype=torch.bfloat16, snapshots=False, tokens=512):
    tensors, options = delta_inputs(tokens, key_dim, value_dim, kind, dtype)
    if snapshots:
        options["chunk_states"] = empty(10, 4, value_dim, key_dim)
        options["snapshot"] = plait.Snapshot(torch.empty(2, 4, value_dim, key_dim), index(2))
    plait.delta_prefill(*tensors, cu_seqlens=index(3), has_state=index(2), **options)


def ring_of(key_dim, value_dim, kind, records=16, flush=None):
    g = torch.empty(3, 4, records, *(() if kind == "gdn" else (key_dim,)))
    return plait.ReplayRing(
        torch.empty(3, 4, records, value_dim), torch.empty(3, 2, records, key_dim), g, index(3), flush
    )


def fused_options(v, key_dim):
    channels = 4 * key_dim + 4 * v.shape[-1]
    conv = plait.Conv(empty(channels, 4), empty(3, channels, 3), empty(channels))
    return {"conv": conv, "norm": plait.Norm(torch.empty_like(v), empty(v.shape[-1]))}


def decode(key_dim, value_dim, kind, ring=False, flush=None, requests=2, pool_dtype=torch.float32, fused=False):
    (*tensors, pool), options = delta_inputs(requests, key_dim, value_dim, kind, torch.bfloat16)
    options["slots"] = index(requests)
    if ring:
        options["ring"] = ring_of(key_dim, value_dim, kind, flush=flush)
    if fused:
        options |= fused_options(tensors[2], key_dim)
    plait.delta_decode(*tensors, pool.to(pool_dtype), **options)


def decode_by_slot(pool_dtype=torch.float32):
    """A batch that fills its pool, and is large enough to go slot by slot."""
    (*tensors, _), options = delta_inputs(512, 128, 128, "kda", torch.bfloat16)
    plait.delta_decode(*tensors, empty(512, 4, 128, 128, dtype=pool_dtype), **options | {"slots": index(512)})


def speculate(key_dim, value_dim, kind, drafts, records=0, requests=2, dtype=torch.bfloat16, fused=False):
    """A verify of packed trees, its commit, and with `records` a ring's upkeep. A `fused` one also takes snapshots."""
    tensors, options = delta_inputs(requests * drafts, key_dim, value_dim, kind, dtype)
    pool, slots, last = tensors[5], index(requests), index(requests)
    ring = ring_of(key_dim, value_dim, kind, records, index(requests)) if records else None
    options |= {"slots": slots, "ring": ring, "parents": index(requests, drafts)}
    conv_state = None
    if fused:
        options |= fused_options(tensors[2], key_dim)
        conv_state = options["conv"].state
        options["snapshots"] = torch.empty(requests, drafts, *pool.shape[1:])
        options["conv_snapshots"] = empty(requests, drafts, *conv_state.shape[1:])
    _, verified = plait.delta_verify(*tensors, cu_seqlens=index(requests + 1), **options)
    plait.delta_commit(pool, verified, last, slots=slots, ring=ring, conv_state=conv_state)
    if ring is not None:
        plait.replay_advance(ring, slots, drafts=verified, last=last)
        plait.replay_advance(ring, slots)
        plait.replay_flush(pool, ring, slots)
        plait.replay_reset(ring, slots)


def residual_bank(rows, weights):
    """The score product and the shared pass, with a read that takes their results."""
    bank = plait.ResidualBank(empty(64, 8, 7168, dtype=rows), empty(12, 7168, dtype=weights), nvb=8)
    bank.read(empty(64, 7168, dtype=rows))


def residual_spread():
    """Every option that only the drop-ins and the collectives use, in one kernel."""
    rows, weight = [empty(2, 2304) for _ in range(7)], empty(2304)
    call = checked_call(Dims("offline"), rows[0], empty(2, 0, 2304), weight, weight, nvb=0, eps=1e-6)
    MIX(
        call._replace(
            rows=rows[1:4], summands=rows[4:6], copies=rows[6:], score_factor=weight, scores=torch.empty(4, 2)
        )
    )


def residual(tokens, hidden=7168, dtype=torch.bfloat16):
    prefix, addend, weight = (empty(*rows, hidden, dtype=dtype) for rows in ((tokens,), (tokens,), ()))
    bank = empty(tokens, 8, hidden, dtype=dtype)
    plait.attn_residual(prefix, bank, weight, weight, nvb=7, addend=addend, write_prefix=True)


def conv(tokens, **options):
    plait.causal_conv(empty(tokens, 1024), empty(1024, 4), empty(1024), empty(3, 1024, 3), slots=index(2), **options)


def recurrent(requests, drafts, kda, verify=False):
    """SGLang's decode, or with `verify` a tree with every buffer and another softplus."""
    channels, tokens = (128,) if kda else (), requests * drafts
    q, v, a, b = empty(1, tokens, 2, 128), empty(1, tokens, 4, 128), empty(1, tokens, 4, *channels), empty(tokens, 4)
    gate = torch.empty(4), a, torch.empty(4, *channels), 2.0 if verify else 1.0, 20.0
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": index(requests + 1), "is_kda": kda}
    if verify:
        options |= {
            "intermediate_states_buffer": empty(2, 4, 4, 128, 128),
            "intermediate_state_indices": index(requests),
            "retrieve_parent_token": index(requests, drafts),
            "cache_ring": True,
            "replayssm_rawv": empty(3, 4, 16, 128),
            "replayssm_rawk": empty(3, 2, 16, 128),
            "replayssm_g": torch.empty(3, 4, 16, *channels),
            "replayssm_beta": torch.empty(3, 4, 16),
        }
    pool = torch.empty(3, 4, 128, 128)
    sglang.fused_sigmoid_gating_delta_rule_update(*gate, q, q, v, b, pool, index(requests), **options)


def draft_conv(requests, drafts):
    x, pool, windows = empty(requests, drafts, 256).mT, empty(3, 256, 16), empty(3, 8, 256, 3)
    slots, tree = index(requests), [index(requests, drafts) for _ in range(3)]
    sglang.causal_conv1d_update(x, pool, empty(256, 4), None, "silu", None, slots, slots, windows, slots, *tree)


def invariant_attention(*sizes, **options):
    with plait.batch_invariant():
        attention(*sizes, **options)


def padded_attention():
    x = empty(2, 100, 2, 64)
    plait.attention(x, x, x, seqused_q=index(2), seqused_k=index(2), first_key=index(2))


class Nest(NamedTuple):
    absent: None
    plain: View
    loose: View


@triton.jit
def _nested_views_kernel(nest, steps):
    for step in range(steps):  # a loop makes Triton rebuild every live value from its type
        store(nest.plain, (step, step), fetch(nest.loose, (step,), None), None)
    tl.static_assert(nest.loose.disguised[0])
    tl.static_assert(nest.plain.strides[1] == 1)


def nested_views():
    _nested_views_kernel[(1,)](Nest(None, view(empty(4, 4)), loose_view(empty(4))), 4, enable_fp_fusion=True)


def append():
    k, v = empty(2, 3, 2, 192), empty(2, 3, 2, 128)
    plait.append_kv(k, v, empty(4, 16, 2, 192), empty(4, 16, 2, 128), index(2, 2), index(2))


def fp8_cache():
    k, k_cache, scale = empty(2, 1, 2, 32), empty(4, 16, 2, 32, dtype=torch.float8_e4m3fn), torch.empty(2)
    cache = k_cache, k_cache.clone(), index(2, 2), index(2)
    plait.append_kv(k, k, *cache, k_scale=scale)
    plait.paged_attention(k, *cache, k_scale=scale, v_scale=scale)


def latent_decode(heads=12, num_splits=1):
    v, k = empty(4, 64, 1, 576).split([512, 64], -1)
    q, qv = empty(2, 1, heads, 64), empty(2, 1, heads, 512)
    plait.paged_attention(q, k, v, index(2, 64), index(2), qv=qv, num_splits=num_splits)


def rotary(tokens, requests, interleaved=True):
    tables = Rotary(empty(tokens, 32), empty(tokens, 32), index(requests), interleaved, tokens % 2 == 0)
    boundaries = {"cu_seqlens_q": index(requests + 1), "cu_seqlens_k": index(requests + 1)}
    rotate(empty(tokens, 12, 256), empty(tokens, 2, 256), tables, **boundaries)


# Every kernel, at the sizes that need the most shared memory under each rule for choosing tiles.
CASES = {
    "attention 128": lambda: attention(128, 128, 1024),
    "attention 192/128": lambda: attention(192, 128, 1024),
    "attention 256": lambda: attention(256, 256, 1024),
    "attention 256 fp32": lambda: attention(256, 256, 1024, torch.float32),
    "paged prefill": lambda: attention(256, 256, 1024, page=528, softcap=30.0, sinks=empty(8), return_lse=True),
    "paged decode": lambda: attention(256, 256, 2, page=16),
    "decode 128": lambda: attention(128, 128, 2),
    "decode 256": lambda: attention(256, 256, 2),
    "padded attention": padded_attention,
    "invariant attention": lambda: invariant_attention(256, 256, 1024, page=16, return_lse=True),
    "fp8 cache": fp8_cache,
    "latent decode": latent_decode,
    "nested views": nested_views,
    "append": append,
    "rotary": lambda: rotary(5, 2),
    "rotary by halves": lambda: rotary(5, 2, interleaved=False),
    "gdn prefill": lambda: prefill(128, 128, "gdn", snapshots=True),
    "gdn prefill 96/192": lambda: prefill(96, 192, "gdn", torch.float16),
    "kda prefill": lambda: prefill(128, 128, "bounded kda"),
    "kda prefill 256": lambda: prefill(256, 256, "kda", snapshots=True),
    "kda prefill fp32": lambda: prefill(128, 128, "kda", torch.float32),
    "gdn decode": lambda: decode(128, 128, "gdn"),
    "kda decode": lambda: decode(256, 256, "bounded kda"),
    "crowded decode": lambda: decode(128, 128, "kda", requests=256, pool_dtype=torch.bfloat16),
    "decode by slot": decode_by_slot,
    "gdn replay": lambda: decode(96, 192, "gdn", ring=True, flush=index(2)),
    "kda replay": lambda: decode(128, 128, "kda", ring=True),
    "fused decode": lambda: decode(256, 256, "gdn", fused=True),
    "fused replay": lambda: decode(128, 128, "bounded kda", ring=True, fused=True),
    # Verify's loop over tiles is unrolled, and further tiles would add only to the time that it takes to compile.
    "gdn drafts": lambda: speculate(96, 72, "gdn", 5, fused=True),
    "kda drafts, long ring": lambda: speculate(128, 64, "bounded kda", 16, records=64),
    "kda drafts 256 fp32": lambda: speculate(256, 32, "bounded kda", 4, records=32, dtype=torch.float32),
    "conv prefill": lambda: conv(100, cu_seqlens=index(3)),
    "conv decode": lambda: conv(2),
    "norm": lambda: plait.gated_norm(empty(5, 4, 128), empty(5, 4, 128), empty(128)),
    "layer norm": lambda: sglang.rms_norm_gated(x=empty(5, 256), weight=empty(256), bias=empty(256), group_size=64),
    "recurrent decode": lambda: recurrent(256, 1, kda=True),
    "recurrent tree": lambda: recurrent(2, 4, kda=False, verify=True),
    "draft conv": lambda: draft_conv(2, 4),
    "residual decode": lambda: residual(1),
    "residual decode fp32": lambda: residual(1, 8192, torch.float32),
    "residual of the widest rows": lambda: residual(2, 65536),
    "residual bank": lambda: residual_bank(torch.bfloat16, torch.bfloat16),
    "residual bank, fp32 weights": lambda: residual_bank(torch.bfloat16, torch.float32),
    "residual bank, mixed dtypes": lambda: residual_bank(torch.float16, torch.float32),
    "residual spread": residual_spread,
    "residual prefill": lambda: residual(512),
}


def usage(kernel):
    return {
        "shared": kernel.metadata.shared,
        "narrow loads": kernel.asm.get("ptx", "").count("ld.global.b16"),
        "races": overwrites_an_operand(kernel.asm["ttgir"]),
    }


def usage_by_case(launched):
    used = {}
    for label, case in CASES.items():
        launched.clear()
        case()
        used[label] = {kernel.name: usage(kernel) for kernel in launched}
    return used


def serve(tokens, requests):
    """Every op on a batch of this size, with a page table as wide as the batch is long."""
    boundaries, slots = index(requests + 1), index(requests)
    for kind in ("gdn", "bounded kda"):
        tensors, options = delta_inputs(tokens, 128, 128, kind, torch.bfloat16)
        plait.delta_prefill(*tensors, cu_seqlens=boundaries, **options | {"slots": slots})
        tensors, options = delta_inputs(requests, 128, 128, kind, torch.bfloat16)
        plait.delta_decode(*tensors, **options | {"slots": slots})
    decode(128, 128, "gdn", ring=True, requests=requests, fused=True)
    speculate(128, 128, "gdn", 4, records=16, requests=requests, fused=True)
    plait.causal_conv(empty(tokens, 256), empty(256, 4), None, empty(3, 256, 3), slots=slots, cu_seqlens=boundaries)
    plait.gated_norm(empty(tokens, 4, 128), empty(tokens, 4, 128), empty(128))
    recurrent(requests, 1 + tokens % 8, kda=False, verify=True)
    draft_conv(requests, 2 + tokens % 7)
    residual(tokens, 512)
    rotary(tokens, requests)
    q, k, cache = empty(tokens, 8, 128), empty(tokens, 2, 128), empty(64, 16, 2, 128)
    plait.attention(q, k, k, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries, causal=True, return_lse=True)
    table = index(requests, 2 + tokens // 16)
    plait.append_kv(k, k, cache, cache.clone(), table, slots, cu_seqlens=boundaries)
    plait.paged_attention(q, cache, cache, table, slots, cu_seqlens_q=boundaries, causal=True)


def compiled_after_warm_up(launched):
    """Warms up on a few batches, which between them take every choice of tiles."""
    batches = (3, 3), (256, 40), (1024, 2), (4096, 2)
    return compiled_later(
        launched, lambda: [serve(*batch) for batch in batches], lambda step: serve(1 + 3 * step**2, 1 + step % 17)
    )


if __name__ == "__main__":
    report = compiled_after_warm_up if "--warm-up" in sys.argv else usage_by_case
    with offline(sys.argv[1]) as kernels:
        print(json.dumps(report(kernels), indent=1))
