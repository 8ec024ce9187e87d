"""Sends each call to plait or to SGLang's own function, and logs each kind of decision once."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from plait.core.backend import forced_backend, use_backend, why_not_hopper, why_not_triton
from plait.core.errors import BackendError, InputError
from plait.hosts.sglang.route import Route

log = logging.getLogger(__package__)

DECLINED = object()


def _is_refusal(error: Exception) -> bool:
    """Whether nothing has been written. The drop-ins restate an InputError as the type that SGLang raises."""
    refused = isinstance(error, (InputError, BackendError, NotImplementedError))
    return refused or (error.__suppress_context__ and isinstance(error.__context__, InputError))


class Router:
    def __init__(self, forced: bool, is_deterministic: Callable[[], bool] = lambda: False) -> None:
        self.forced, self._is_deterministic = forced, is_deterministic
        self.greeting: str | None = None  # waits for the first call, since SGLang sets up logging after its plugins
        self._logged: set[Hashable] = set()

    @functools.cached_property
    def _device(self) -> torch.device:
        """A worker has one GPU, and has chosen it by its first call."""
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    @functools.cached_property
    def _why_not_on_device(self) -> str | None:
        if self._device.type == "cuda" and forced_backend() == "torch":
            return "PLAIT_BACKEND is torch, which is slow and cannot be captured"
        if self._device.type == "cuda" and (reason := why_not_triton(self._device)):
            return reason
        if not self.forced and (reason := why_not_hopper(self._device)):
            return f"{reason}, and plait has been timed only on Hopper; PLAIT_SGLANG=force runs it anyway"
        return None

    @functools.cached_property
    def _forced_backends(self) -> tuple[str, ...] | None:
        """Those that every route tries, if the routes do not choose."""
        if backend := forced_backend():
            return (backend,)
        return ("torch",) if self._device.type != "cuda" else None

    def why_not_now(self) -> str | None:
        """The reason that no call at all runs on plait."""
        if self._is_deterministic():
            return "deterministic inference is on, and plait's choice of kernel depends on the batch"
        return self._why_not_on_device

    def _log_once(self, key: Hashable, level: int, *message: object) -> None:
        if key not in self._logged:
            self._logged.add(key)
            log.log(level, *message)

    def _backends(self, route: Route) -> tuple[str, ...]:
        if self._forced_backends:
            return self._forced_backends
        return ("hopper", "triton") if self.forced and "hopper" in route.backends else route.backends

    def serve(self, route: Route, /, *args: Any, **kwargs: Any) -> Any:
        """The result, or DECLINED if nothing has been written."""
        if reason := self.why_not_now():
            self._log_once(reason, logging.WARNING, "plait leaves every call to SGLang: %s", reason)
            return DECLINED
        if self.greeting:
            log.info("%s", self.greeting)
            self.greeting = None
        message = "plait leaves a call of %s to SGLang: %s"
        if not self.forced and (reason := route.why_untimed(*args, **kwargs)):
            self._log_once((route.target, reason), logging.INFO, message, route.name, reason)
            return DECLINED
        # A named backend raises where an open choice would fall to the slow torch one.
        for backend in self._backends(route):
            try:
                with use_backend(backend):
                    return route.run(*args, **kwargs)
            except Exception as error:
                if not _is_refusal(error):
                    raise
                reason = str(error)
        self._log_once(route.target, logging.WARNING, message, route.name, reason)  # its reasons may name sizes
        return DECLINED

    def around(self, route: Route, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Given its route, one of SGLang's AROUND hooks."""
        # Dynamo can trace neither the choice of a backend nor a refusal.
        if not is_dynamo_compiling() and (result := self.serve(route, *args, **kwargs)) is not DECLINED:
            return result
        return route.fall_back(original, *args, **kwargs) if route.fall_back else original(*args, **kwargs)
