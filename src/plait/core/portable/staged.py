"""Hands a compiled kernel straight to the CUDA driver, with every parameter but its addresses packed beforehand.

That takes half the time of Triton's launcher, which parses each stride again and asks the driver about the context.
"""

import ctypes
import functools
import itertools
import re
import struct
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_SCALARS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "i1": "b", "u1": "B"}
_WORD = 8  # bytes of an address, and of the room that any parameter gets
_HIDDEN_ADDRESSES = 2  # Triton's last parameters, of scratch memory that these kernels do without
_DEPENDENT_LAUNCH = struct.pack("i4xi60x", 6, 1)  # a CUlaunchAttribute
# A CUlaunchConfig: grid, block and shared memory; then the stream, the attributes and their count.
_SIZES, _QUEUE = struct.Struct("7I4x"), "PPI4x"


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _parameter_sizes(ptx: str) -> list[int]:
    """The driver would tell their count only by an error, which compute-sanitizer reports."""
    signature = ptx.partition(".entry ")[2].partition(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param .*?\.[bfsu](\d+) ", signature)]


class Staged(threading.local):
    """Each thread has its own copy. It calls `fill(stream, *attributes, *addresses)`, then `launch()`, which is 0 if
    the kernel is queued. The driver has copied the parameters by then.
    """

    def __init__(self, function: int, sizes: bytes, parameters: list[bytes | None]) -> None:
        """A parameter is None where `fill` puts an address."""
        varying = struct.Struct(f"{_QUEUE}{parameters.count(None)}P")
        fixed = b"".join(value.ljust(_WORD, b"\0") for value in parameters if value is not None)
        memory = ctypes.create_string_buffer(sizes + bytes(varying.size) + fixed)
        start = ctypes.addressof(memory) + len(sizes)
        addresses, scalars = (itertools.count(start + size, _WORD) for size in (struct.calcsize(_QUEUE), varying.size))
        places = [next(addresses if value is None else scalars) for value in parameters]
        table = (ctypes.c_void_p * len(places))(*places)
        self.fill = functools.partial(varying.pack_into, memory, len(sizes))
        self.launch = functools.partial(
            _driver().cuLaunchKernelEx, ctypes.byref(memory), ctypes.c_void_p(function), ctypes.byref(table), None
        )


_attribute = ctypes.create_string_buffer(_DEPENDENT_LAUNCH)


def _typed(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """(Triton's type, value) of each parameter that is not compiled in."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _typed(*pair)
    elif kind != "constexpr":
        yield kind, value


def stage(compiled: Any, grid: tuple[int, ...], values: tuple[Any, ...]) -> tuple[Staged, tuple[Any, ...]] | None:
    """(the launch, what `fill` takes after the stream, with a tensor for each address)

    None for a kernel that needs more than addresses and plain numbers, or whose parameters are not as expected.
    """
    metadata = compiled.metadata
    special = metadata.global_scratch_size, metadata.profile_scratch_size, metadata.launch_cooperative_grid
    if type(compiled.run).__name__ != "CudaLauncher" or any(special) or metadata.num_ctas != 1:
        return None
    parameters: list[bytes | None] = []
    tensors = []
    for kind, value in _typed(tuple(compiled.src.signature.values()), values):
        if kind.startswith("*") and isinstance(value, Tensor):
            parameters.append(None)
            tensors.append(value)
        elif kind in _SCALARS:
            parameters.append(struct.pack(_SCALARS[kind], value))
        else:
            return None
    parameters += [bytes(_WORD)] * _HIDDEN_ADDRESSES
    expected = [_WORD if value is None else len(value) for value in parameters]
    if _parameter_sizes(compiled.asm.get("ptx", "")) != expected:
        return None
    sizes = _SIZES.pack(*grid, 32 * metadata.num_warps, 1, 1, metadata.shared)
    attributes = ctypes.addressof(_attribute), int(metadata.launch_pdl)
    return Staged(compiled.function, sizes, parameters), (*attributes, *tensors)
