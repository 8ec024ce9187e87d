"""Launches a compiled kernel again, without Triton's binding, specialisation and look-up."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.knobs import compilation, runtime

from plait.core.portable.launch import with_allocator
from plait.core.tape import Launched

_KNOWN_C_LAUNCHER = triton.__version__.startswith("3.6.")  # its arguments change between releases, unlike `run`'s


def triton_settings() -> tuple[Any, ...]:
    """Whether launches are free of hooks, and then what makes Triton compile another kernel."""
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    # A hook is a chain of calls, unless someone has assigned a function or None.
    hooked = getattr(before, "calls", before) or getattr(after, "calls", after)
    return not hooked, runtime.debug, compilation.instrumentation_mode


def is_repeatable(launch: Launched) -> bool:
    """The interpreter compiles nothing, AMD's kernels are specialised on a storage's size, and hooks need Triton."""
    return launch.compiled is not None and launch.compiled.metadata.target.backend == "cuda" and triton_settings()[0]


def device_and_stream() -> tuple[Callable[[], Any], Callable[[Any], int]]:
    """The functions that give the current device, and a device's current stream."""
    driver = triton.runtime.driver.active
    device = driver.get_current_device
    if device is torch.cuda.current_device:  # which first makes sure that CUDA is initialised
        device = getattr(torch._C, "_cuda_getDevice", device)
    return device, driver.get_current_stream


def grid_and_values(launch: Launched) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """A grid of three axes, and a value for each of the function's parameters."""
    named = launch.function.params[len(launch.arguments) :]
    values = *launch.arguments, *(launch.constants.get(parameter.name, parameter.default) for parameter in named)
    return (*launch.grid, 1, 1)[:3], values


def unpack(launch: Launched) -> tuple[Callable[..., None], tuple[int, ...], tuple[Any, ...]]:
    """(launcher, grid, rest), for `launcher(*grid, stream, *rest)`. An address may stand for a tensor in `rest`."""
    compiled, launcher, (grid, values) = launch.compiled, launch.compiled.run, grid_and_values(launch)
    rest = compiled.packed_metadata, None, None, None, *values  # no hooks, and no metadata for them
    if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
        launcher = functools.partial(with_allocator, launch.device, launcher)
    elif _KNOWN_C_LAUNCHER and type(launcher).__name__ == "CudaLauncher":
        launcher, rest = launcher.launch, (launcher.launch_cooperative_grid, launcher.launch_pdl, None, None, *rest)
    return launcher, grid, (compiled.function, *rest)
