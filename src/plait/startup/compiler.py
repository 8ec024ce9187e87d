"""Compiles the kernels that a rehearsal notes, each in a forked process, and then loads them from Triton's cache.

Threads would take turns at Triton's Python front end, and fresh processes would each import PyTorch again. A child
only fills the cache. If it fails, this process compiles that kernel itself, and so gets the error.
"""

import contextvars
import gc
import hashlib
import os
import signal
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import triton
from triton.runtime.cache import get_cache_manager

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 600  # a child may have inherited a lock that no thread of its own will release


class _Job(Future[Any]):
    """Whoever wants its result works it out, so nothing waits forever on a warm-up that was interrupted."""

    def __init__(self, build: Callable[[], Any], kernel: Any) -> None:
        super().__init__()
        self.build, self.name, self.is_slow = build, kernel.__name__, kernel.is_gluon()

    def result(self, timeout: float | None = None) -> Any:
        return self.build()

    def is_cached(self) -> bool:
        """A guess at Triton's scheme. If it is wrong, warm-up is only slower."""
        digest = hashlib.sha256(getattr(self, "_key", "").encode()).hexdigest()
        return bool(get_cache_manager(digest).get_group(f"{self.name}.json"))


def _work(job: _Job, target: Any) -> NoReturn:
    """The life of a child. It must not touch the GPU, nor finalise what it inherited."""
    try:
        gc.freeze()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        driver = triton.runtime.driver.active
        driver.get_current_target = lambda: target
        kernel = job.build()
        driver.launcher_cls(kernel.src, kernel.metadata)  # in some versions, a C compiler runs for each kernel
    finally:
        os._exit(0)


def _start(job: _Job, target: Any) -> int | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            return os.fork() or _work(job, target)
    except OSError:  # out of memory or of processes
        return None


def _has_ended(child: int, options: int = os.WNOHANG) -> bool:
    try:
        return os.waitpid(child, options)[0] != 0
    except ChildProcessError:  # the program reaps its children itself
        return True


def _kill(child: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def in_parallel(jobs: Sequence[_Job], processes: int) -> Generator[int, None, None]:
    """Yields how many jobs have ended, many times a second."""
    target = triton.runtime.driver.active.get_current_target()
    waiting = sorted(jobs, key=lambda job: job.is_slow)
    deadlines: dict[int, float] = {}
    try:
        while waiting or deadlines:
            while waiting and len(deadlines) < processes:
                if child := _start(waiting.pop(), target):
                    deadlines[child] = time.monotonic() + _PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)
            for child, deadline in list(deadlines.items()):
                if _has_ended(child):
                    del deadlines[child]
                elif time.monotonic() > deadline:
                    _kill(child)
            yield len(jobs) - len(waiting) - len(deadlines)
    finally:
        for child in deadlines:
            _kill(child)
            _has_ended(child, 0)


class Compiler(Executor):
    """Triton's asynchronous mode hands it each variant that is not in memory, once."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._noted: dict[int, Any] = {}  # kernels, or Triton's promises of them
        self._latest: Any = None
        self._context = contextvars.copy_context()  # the mode must reach no other use of Triton
        self._context.run(triton.AsyncCompileMode(self).__enter__)

    def note(self, kernel: Any, compile_kernel: Callable[[], object]) -> None:
        self._latest, known = kernel, len(self._jobs)
        compiled: Any = self._context.run(compile_kernel)
        if len(self._jobs) > known and self._jobs[-1].is_cached():
            self._jobs.pop()
            compiled = compiled.result()  # now, so that Triton finds it in memory for the calls that follow
        self._noted[id(compiled)] = compiled

    def submit(self, build: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self._jobs.append(_Job(build, self._latest))
        return self._jobs[-1]

    def uncached(self) -> list[_Job]:
        return self._jobs

    def load(self, ignore_errors: bool) -> set[Any]:
        """Puts every noted kernel on the current GPU, and returns them."""
        loaded = set()
        for noted in self._noted.values():
            with suppress(Exception) if ignore_errors else nullcontext():
                kernel = noted.result() if hasattr(noted, "result") else noted
                kernel._init_handles()
                loaded.add(kernel)
        return loaded
