"""Defines and launches Triton kernels, and says what a device offers them."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from plait.core.rehearsing import current_rehearsal
from plait.core.tape import Launched, current_tape

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Gpu(NamedTuple):
    processors: int
    shared_memory: int  # bytes that one block may use
    capability: int  # 90 for Hopper; 0 if the GPU is not NVIDIA's
    copy_engine: bool  # whether descriptors are more than plain loads. The interpreter runs them too


@functools.cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(processors=4, shared_memory=227 << 10, capability=0, copy_engine=True)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    with torch.cuda.device(_ordinal(device)):
        target = triton.runtime.driver.active.get_current_target()
    capability = target.arch if target.backend == "cuda" else 0
    return Gpu(properties["multiprocessor_count"], properties["max_shared_mem"], capability, capability >= 90)


def _ordinal(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1  # torch.cuda.device(-1) does nothing


def kernel(function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> Any:
    """`jit` for a kernel. It is not specialised on arguments annotated `int`, so no length recompiles it."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is int]
    return jit(function, do_not_specialize=sizes)


@triton.jit
def follow_previous_kernel() -> None:
    """Every kernel calls this before it touches memory: from Hopper on, it starts while the one before it ends."""
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


def run(compiled: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> Any:
    """Launches on the current stream of `device`, whichever device is current. Returns the kernel, if one ran."""
    if 0 in grid:
        return None
    if current_rehearsal():
        _compile(compiled, device, arguments, constants)
        return None

    def launch(*values: Any, **options: Any) -> Any:
        return compiled[grid](*values, **options)

    if (tape := current_tape()) is None:
        return _call(launch, device, *arguments, **constants)
    tape.spoiled |= not torch._C._is_torch_function_mode_enabled()  # or it has missed what came before
    with torch._C.DisableTorchFunction():  # Triton's scratch is not the call's own allocation
        binary = _call(launch, device, *arguments, **constants)
    tape.launches.append(Launched(compiled, binary, grid, device, arguments, constants))
    return binary


class Launch(NamedTuple):
    """A launch as a value, for kernels that are compiled before they are needed."""

    kernel: Any
    blocks: int
    arguments: tuple[Any, ...]
    constants: Mapping[str, Any]

    def run(self, device: torch.device) -> Any:
        return run(self.kernel, (self.blocks,), device, *self.arguments, **self.constants)

    def compile(self, device: torch.device) -> None:
        _compile(self.kernel, device, self.arguments, self.constants)


def _compile(kernel: Any, device: torch.device, arguments: tuple[Any, ...], constants: Mapping[str, Any]) -> None:
    def build() -> Any:
        return _call(functools.partial(kernel.run, grid=(1,), warmup=True), device, *arguments, **constants)

    if rehearsal := current_rehearsal():
        rehearsal.note(kernel, build)
    else:
        build()


_completed: set[object] = set()  # compiled kernels whose companions are compiled too


def compile_companions(compiled: object, companions: Callable[[], Iterable[Launch]], device: torch.device) -> None:
    """Once for each kernel that ran, compiles those that the same call may need at other lengths."""
    if current_rehearsal() or (compiled is not None and compiled not in _completed):
        for companion in companions():
            companion.compile(device)
        _completed.add(compiled)


def _call(function: Callable[..., Any], device: torch.device, *arguments: Any, **constants: Any) -> Any:
    if describe(device).capability >= 90:
        constants["launch_pdl"] = True
    with torch.cuda.device(_ordinal(device)):
        return with_allocator(device, function, *arguments, enable_fp_fusion=True, **constants)


def with_allocator(device: torch.device, function: Callable[..., Any], /, *arguments: Any, **constants: Any) -> Any:
    """Descriptors made on the device need an allocator, and the caller's own must survive."""

    def launch() -> Any:
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        return function(*arguments, **constants)

    return contextvars.copy_context().run(launch)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 1) -> int:
    """The tile that holds `size` elements: a power of two."""
    return max(least, 1 << max(size - 1, 0).bit_length())


# For kernels. SGLang replaces `triton.next_power_of_2` with a function that they cannot call.
static_padded = triton.constexpr_function(padded)


@triton.jit
def _probe_kernel(x: tl.tensor) -> None:
    tl.store(x, 0.0)


def probe(device: torch.device) -> str | None:
    """The reason that no kernel can run on `device`, if there is one. Compiles a small kernel, but launches nothing."""
    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and Triton needs a GPU (or TRITON_INTERPRET=1)"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    try:
        with torch.cuda.device(device):
            _probe_kernel.warmup(torch.float32, grid=(1,), enable_fp_fusion=True)._init_handles()
    except Exception as error:  # a missing C compiler, Python headers or ptxas each raise something else
        return f"Triton cannot compile here ({type(error).__name__}: {error}); it needs a C compiler and Python headers"
    return None
