"""Registers the routes with SGLang, and reports those that fail, since SGLang carries on without them."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import sglang
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from plait.hosts.sglang import attention, conv, decode, norms, prefill, residual
from plait.hosts.sglang.route import Route
from plait.hosts.sglang.router import Router, log

TESTED_VERSION = "0.5.23"
ROUTES = (*prefill.ROUTES, *decode.ROUTES, *conv.ROUTES, *norms.ROUTES, *residual.ROUTES, *attention.ROUTES)


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _resolve(target: str) -> Any:
    """Like `pkgutil.resolve_name`, which would hide why a module does not import."""
    name, *parts = target.split(".")
    found = importlib.import_module(name)
    for part in parts:
        is_submodule = hasattr(found, "__path__") and not hasattr(found, part)
        found = importlib.import_module(f"{found.__name__}.{part}") if is_submodule else getattr(found, part)
    return found


def _why_unfit(route: Route) -> str | None:
    try:
        target = _resolve(route.target)
    except Exception as error:  # importing a module of SGLang can raise anything
        return f"is missing ({type(error).__name__}: {error})"
    if not route.any_parameters and (ours := _parameters(route.run)) != (theirs := _parameters(target)):
        return f"has other parameters than plait knows ({', '.join(sorted({*ours} ^ {*theirs})) or 'their order'})"
    return None


def _complain(route: Route, problem: str) -> None:
    log.error("plait could NOT hook %s: in SGLang %s, %s %s", route.name, sglang.__version__, route.target, problem)


def _once_applied(callback: Callable[[], None]) -> None:
    """SGLang applies hooks after its last plugin, and offers no way to hear of that."""
    apply_hooks = vars(HookRegistry)["apply_hooks"]

    def apply_and_call() -> None:
        HookRegistry.apply_hooks = apply_hooks
        HookRegistry.apply_hooks()
        callback()

    HookRegistry.apply_hooks = apply_and_call


def _audit(router: Router, wanted: list[Route], originals: dict[Route, object]) -> None:
    applied = []
    for route, original in originals.items():
        if _resolve(route.target) is original:
            _complain(route, "did not take its hook; SGLang's own log says why")
            continue
        applied.append(route)
        if route.promises:
            owner = _resolve(route.target.rpartition(".")[0])
            setattr(owner, route.promises, property(lambda kernel: router.why_not_now() is None))
    incomplete = {route.name for route in wanted if route not in applied}
    names = dict.fromkeys(route.name + " (in part)" * (route.name in incomplete) for route in applied)
    router.greeting = f"plait runs these in SGLang {sglang.__version__}: {', '.join(names) or 'nothing'}"


def install(forced: bool) -> None:
    if sglang.__version__ != TESTED_VERSION:
        log.warning("plait has been tested with SGLang %s, and not with %s", TESTED_VERSION, sglang.__version__)
    router, originals = Router(forced, is_batch_invariant_mode_enabled), dict[Route, object]()
    wanted = [route for route in ROUTES if forced or not route.only_forced]
    for route in wanted:
        if route.needs and route.needs not in originals:
            continue
        if problem := _why_unfit(route):
            _complain(route, problem)
            continue
        originals[route] = _resolve(route.target)
        HookRegistry.register(route.target, partial(router.around, route), HookType.AROUND)
    _once_applied(lambda: _audit(router, wanted, originals))
