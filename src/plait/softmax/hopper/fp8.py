"""An FP8 cache is multiplied in fp16, which one instruction makes of two e4m3 numbers.

Queries follow: each row, times the cache's scale, is brought into fp16's range by a power of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from plait.core.hopper.primitives import reinterpret, swizzled, sync_warps
from plait.core.portable.views import View, fetch
from plait.softmax.hopper.forms import Scoring
from plait.softmax.hopper.jobs import Job
from plait.softmax.hopper.rings import Ring, acquire, open_ring, release, reserve, rows_of_strip, strip_of, tile_ring

_PASS = gl.constexpr(16)


@gluon.jit
def cache_scale(scales: View | None, job: Job) -> gl.tensor:
    if scales is None:
        return 1.0
    else:
        return fetch(scales, (job.request, job.head), job.used > 0)


@gluon.jit
def landing_ring(DTYPE: gl.constexpr, KEYS: gl.constexpr, DIM: gl.constexpr) -> Ring:
    """For two halves of a step, before they are widened."""
    ring = tile_ring(DTYPE, 2, KEYS, DIM)
    open_ring(ring, 1)
    return ring


@gluon.jit
def widen_half(raw: Ring, ring: Ring, count: gl.tensor) -> None:
    """One warp turns an entry of `raw` into half an entry of `ring`."""
    STRIPS: gl.constexpr = raw.memory.shape[0] // raw.ready.shape[0]
    PASSES: gl.constexpr = raw.memory.shape[1] // _PASS
    WIDTH: gl.constexpr = raw.memory.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [1, 1], [1, 0])
    raw_slot, slot = acquire(raw, count), reserve(ring, count >> 1)
    for piece in range(PASSES):
        strips: gl.tuple = ()
        for strip in gl.static_range(STRIPS):
            narrow = rows_of_strip(raw, raw_slot, strip, piece, _PASS)
            for half in gl.static_range(WIDTH // 64):
                strips += (narrow.slice(64 * half, 64, dim=1).load(LAYOUT),)
        for strip in gl.static_range(len(strips)):
            rows_of_strip(ring, slot, strip, (count & 1) * PASSES + piece, _PASS).store(strips[strip].to(gl.float16))
    release(raw, count)
    if count & 1 != 0:
        fence_async_shared()
        mbarrier.arrive(ring.ready.index(slot))


@gluon.jit
def as_halves(ring: Ring) -> Ring:
    """The same ring of queries, to be read after `halve_queries`."""
    SHAPE: gl.constexpr = ring.memory.shape
    return Ring(reinterpret(ring.memory, gl.float16, SHAPE, swizzled(SHAPE[2])), ring.ready, ring.empty)


@gluon.jit
def as_pairs(ring: Ring) -> Ring:
    """The same ring of FP8 tiles, with two columns to an element, so that ldmatrix can read it."""
    SHAPE: gl.constexpr = [ring.memory.shape[0], ring.memory.shape[1], ring.memory.shape[2] // 2]
    return Ring(reinterpret(ring.memory, gl.int16, SHAPE, swizzled(SHAPE[2])), ring.ready, ring.empty)


@gluon.jit
def _scaled_strip(
    ring: Ring,
    slot: gl.tensor,
    strip: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    LAYOUT: gl.constexpr,
    F: gl.constexpr,
) -> gl.tensor:
    return strip_of(ring, slot, strip).load(LAYOUT).to(gl.float32) * gl.where(strip < F.dim // 64, k_scale, v_scale)


@gluon.jit
def halve_queries(
    ring: Ring, slot: gl.tensor, scoring: Scoring, job: Job, NARROW: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    """Rewrites a tile in place, and returns what each row's scores must be multiplied by.

    The NARROW kernel gets each strip's even columns before its odd ones, as `unpair` leaves the keys. It also gets
    loops, since its code must be short. They would make the wide one spill.
    """
    ROWS: gl.constexpr = ring.memory.shape[1]
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0]
    RUN: gl.constexpr = min(ROWS // 2, 16)  # so that no two threads hold the same
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [RUN // 2, 64 // RUN], [4, 1], [1, 0])
    k_scale, v_scale = cache_scale(scoring.k_scale, job), cache_scale(scoring.v_scale, job)
    sizes = gl.zeros([ROWS, 64], gl.float32, LAYOUT)
    for strip in (range if NARROW else gl.static_range)(STRIPS):
        sizes = gl.maximum(sizes, gl.abs(_scaled_strip(ring, slot, strip, k_scale, v_scale, LAYOUT, F)))
    largest = gl.max(sizes, 1)
    exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - 14, 1)  # the largest becomes 2^14 to 2^15
    shrink = ((254 - exponent) << 23).to(gl.float32, bitcast=True)[:, None]
    halves = as_halves(ring)
    for strip in (range if NARROW else gl.static_range)(STRIPS):
        x = (_scaled_strip(ring, slot, strip, k_scale, v_scale, LAYOUT, F) * shrink).to(gl.float16)
        if NARROW:
            x = x.reshape([ROWS, 32, 2]).permute([0, 2, 1]).reshape([ROWS, 64])
        strip_of(halves, slot, strip).store(x)
    fence_async_shared()
    sync_warps()
    return (exponent << 23).to(gl.float32, bitcast=True)


@gluon.jit
def unpair(pairs: gl.tensor) -> gl.tuple:
    """(the first, the second) FP8 number of each element, in fp16."""
    ASM: gl.constexpr = """{ .reg .b32 a; .reg .b16 x, y; prmt.b32 a, $2, 0, 0x3120; mov.b32 {x, y}, a;
        cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y; }"""
    even, odd = gl.inline_asm_elementwise(ASM, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)
    return even, odd
