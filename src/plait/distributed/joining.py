"""The backend of the kernels that join the ranks' partial results."""

from contextlib import AbstractContextManager, nullcontext

from plait.core.backend import forced_backend, use_backend


def joining_backend() -> AbstractContextManager[None]:
    """They have no Hopper kernel, so forcing `hopper` is about the work that they join."""
    return use_backend("triton") if forced_backend() == "hopper" else nullcontext()
