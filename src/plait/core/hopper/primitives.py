"""Small device functions for Gluon kernels, and one name for each thing that Triton has renamed."""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from plait.core.portable import launch

# Waits for the warps of one partition.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # the old name lingers, but raises
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
start_pointer_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))

kernel = functools.partial(launch.kernel, jit=gluon.jit)


@gluon.constexpr_function
def accumulator(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """The layout of a product: 16 rows to a warp."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def left_operand(layout: gl.NVMMADistributedLayout) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, layout, 2)


@gluon.constexpr_function
def right_operand(layout: gl.NVMMADistributedLayout) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, layout, 2)


@gluon.constexpr_function
def swizzled(columns: int, bits: int = 16, rank: int = 2) -> gl.NVMMASharedLayout:
    """The layout of a tile in shared memory that tensor cores can read."""
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.constexpr_function
def unswizzled(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    if _PUBLIC_REINTERPRET:
        return memory.reinterpret(DTYPE, SHAPE, LAYOUT)
    else:
        return memory._reinterpret(DTYPE, SHAPE, LAYOUT)


@gluon.jit
def zero_product(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator(COLUMNS, gl.num_warps()))


@gluon.jit
def row_index(ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def column_index(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def axis_index(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Positions along one of three axes."""
    if AXIS == 0:
        return row_index(SIZE, gl.SliceLayout(2, LAYOUT))[:, :, None]
    elif AXIS == 1:
        return row_index(SIZE, gl.SliceLayout(0, LAYOUT))[None, :, :]
    else:
        return column_index(SIZE, gl.SliceLayout(0, LAYOUT))[None, :, :]


@gluon.jit
def for_rows(vector: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A vector from shared memory, with one entry for each row of a tile."""
    return vector.load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def for_columns(vector: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def relabel(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """x in another layout. It fails to compile if data would have to move between threads."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def column_halves(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    left, right = gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))
    return relabel(left, LAYOUT), relabel(right, LAYOUT)


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return relabel(gl.join(left, right).permute([0, 2, 1]).reshape([left.shape[0], 2 * left.shape[1]]), LAYOUT)


@gluon.constexpr_function
def _two_parts_asm(dtype: gl.dtype) -> str:
    if dtype.is_bf16():
        widen = "shl.b32 a, $0, 16; and.b32 b, $0, 0xffff0000;"
    else:
        widen = "mov.b32 {x, y}, $0; cvt.f32.f16 a, x; cvt.f32.f16 b, y;"
    narrow = f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32"
    return (
        f"{{ .reg .b32 a, b, c, d; .reg .b16 x, y; mov.b32 c, $2; mov.b32 d, $3; {narrow} $0, d, c; {widen}"
        f" sub.f32 a, c, a; sub.f32 b, d, b; {narrow} $1, b, a; }}"
    )


@gluon.jit
def two_parts(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """fp32 x rounded to 16 bits, and what the rounding left over."""
    most, rest = gl.inline_asm_elementwise(
        _two_parts_asm(DTYPE), "=r,=r,r,r", [x], (DTYPE.value, DTYPE.value), is_pure=True, pack=2
    )
    return most, rest


@gluon.jit
def scale_parts(most: gl.tensor, rest: gl.tensor, factor: gl.tensor, factor_rest: gl.tensor) -> gl.tuple:
    """The product of two numbers that are in two parts of bf16, in two parts. That is cheaper than by way of fp32."""
    ASM: gl.constexpr = """{ .reg .b32 a; mul.rn.bf16x2 $0, $2, $4; neg.bf16x2 a, $0; fma.rn.bf16x2 a, $2, $4, a;
        fma.rn.bf16x2 a, $2, $5, a; fma.rn.bf16x2 $1, $3, $4, a; }"""
    most, rest = gl.inline_asm_elementwise(
        ASM, "=&r,=r,r,r,r,r", [most, rest, factor, factor_rest], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2
    )
    return most, rest


@gluon.jit
def to_half(x: gl.tensor) -> gl.tensor:
    """fp32 x in fp16, two numbers to an instruction. Left to itself, Triton would move selections past this."""
    ASM: gl.constexpr = "{ .reg .b32 a, b; mov.b32 a, $1; mov.b32 b, $2; cvt.rn.f16x2.f32 $0, b, a; }"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [x], gl.float16, is_pure=True, pack=2)


@gluon.jit
def pick(x: gl.tensor, chosen: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """The one `chosen` entry along an axis. This is free if the choice is among a thread's registers."""
    return gl.sum(gl.where(chosen, x.to(gl.int32, bitcast=True), 0), AXIS).to(gl.float32, bitcast=True)


@gluon.jit
def fresh(x: gl.tensor) -> gl.tensor:
    """x, hidden from the compiler. It would compute what follows from x before a loop, and then spill it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """x, which ptxas then knows to be the same in all lanes. It keeps what follows from x in uniform registers."""
    ASM: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(ASM, "=r,r", [x], gl.int32, is_pure=True, pack=1)


@gluon.jit
def always(parity: gl.tensor) -> gl.tensor:
    """True, as the compiler cannot tell. Only a branch keeps ptxas from moving work out of a product's shadow."""
    return fresh(parity) < 2


@gluon.jit
def hold_order(count: gl.tensor) -> None:
    """A loop that never runs, as no count is negative. ptxas would lift a later wait above the earlier arithmetic."""
    ASM: gl.constexpr = """{ .reg .pred p; setp.lt.s32 p, $1, 0; AGAIN: @p nanosleep.u32 1; @p bra.uni AGAIN;
        mov.b32 $0, 0; }"""
    gl.inline_asm_elementwise(ASM, "=r,r", [count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def offset_columns(rows: gl.tensor, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """(i, j) that compare as `rows` and a product's column numbers do, with j known at compile time."""
    columns = column_index(COLUMNS, LAYOUT)
    return fresh(rows) - (columns & 6), columns & ~6


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """x in fp32. Left to itself, Triton spends two instructions on every second bf16 number."""
    if x.dtype == gl.bfloat16:
        ASM: gl.constexpr = "{ .reg .b32 a; mov.b32 a, $2; shl.b32 $0, a, 16; and.b32 $1, a, 0xffff0000; }"
        return gl.inline_asm_elementwise(ASM, "=r,=r,r", [x], gl.float32, is_pure=True, pack=2)
    else:
        return x.to(gl.float32)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """One instruction, where a division takes several to keep subnormal numbers."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def logarithm(x: gl.tensor) -> gl.tensor:
    """In base 2, to within about 2^-22. `gl.log2` takes two dozen instructions."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_sum(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.associative_scan(x, AXIS, _add)


@gluon.jit
def quotient(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """Of numbers that are not negative, in half the instructions of a signed division."""
    return (x.to(gl.uint32) // gl.to_tensor(y).to(gl.uint32)).to(gl.int32)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def set_barriers(barriers: gl.shared_memory_descriptor, ARRIVALS: gl.constexpr) -> None:
    """A partition arrives once, however many threads it has."""
    COUNT: gl.constexpr = barriers.shape[0]
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
