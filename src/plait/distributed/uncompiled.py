"""Keeps a function that communicates out of torch.compile's graphs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """The graph breaks around it. Ranks with different shapes could compile to different orders of messages."""
    # The private one does not import the compiler, which takes seconds, until the function is called.
    return cast(Function, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function))
