"""Four real processes, kept for a whole run, that call a module-level function on groups of them.

    def halves(group, tokens): ...                     # runs on each rank, and asserts or returns something

    @pytest.mark.parametrize("size", GROUPS)
    def test_halves(ranks, size):
        results = ranks.run(size, halves, 10)          # by rank within the group

Arguments and results are pickled. Each call starts from the same seed on every rank. The groups use Gloo, so with a GPU
all ranks share it. After a failure the processes are replaced, so catch expected errors inside the function.
"""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait.core.shortcut import forget_shortcuts
from tests.support import DEVICE

# The global ranks of each group. In the smaller ones they differ from the ranks within the group.
MEMBERS = {1: [2], 2: [1, 3], 3: [1, 2, 3], 4: [0, 1, 2, 3], "nccl": [0]}
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)  # of one rank
GROUPS = [2, 3, 4, NCCL]

_TIMEOUT = 400 if DEVICE == "cuda" else 90  # seconds. A rank may wait while another compiles several kernels
_GRACE = 1  # seconds for the others to report, once a rank has failed

# Importing takes seconds, so the processes are forked from one that has done it. CUDA may not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "forkserver")
_CONTEXT.set_forkserver_preload(["plait", "pytest", "hypothesis", "torch._dynamo", "triton.runtime.interpreter"])


class Failure(NamedTuple):
    description: str


def _join(rank, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    timeout = timedelta(seconds=_TIMEOUT)
    dist.init_process_group("gloo", store=dist.FileStore(store, 4), rank=rank, world_size=4, timeout=timeout)
    groups = {size: dist.new_group(MEMBERS[size], timeout=timeout) for size in (1, 2, 3)} | {4: dist.group.WORLD}
    if DEVICE == "cuda":
        groups["nccl"] = dist.new_group(MEMBERS["nccl"], timeout=timeout, backend="nccl")
    return groups


def _call(groups, job):
    size, function, arguments, options, check, backend = pickle.loads(job)
    torch.manual_seed(0)
    forget_shortcuts()
    forced = plait.use_backend(backend) if backend else contextlib.nullcontext()
    with mock.patch.dict(os.environ, PLAIT_CHECK=str(int(check))), forced:
        return function(groups[size], *arguments, **options)


def _serve(rank, store, pipe):
    import tests.conftest  # noqa: F401 (sets up threads and Triton's interpreter)

    groups = _join(rank, store)
    with contextlib.suppress(EOFError):  # the tests' process has gone
        while True:
            job = pipe.recv_bytes()
            try:
                reply = pickle.dumps(_call(groups, job))
            except BaseException:  # pytest's own failures are not Exceptions
                reply = pickle.dumps(Failure(traceback.format_exc()))
            pipe.send_bytes(reply)


class Ranks:
    def __init__(self):
        self._processes, self._pipes, self._directory = [], [], None

    def _start(self):
        self._directory = tempfile.TemporaryDirectory()
        for rank in range(4):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, os.path.join(self._directory.name, "store"), theirs
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._directory:
            self._directory.cleanup()
        self._processes, self._pipes, self._directory = [], [], None

    def _collect(self, pipes, may_die):
        results, deadline = {}, time.monotonic() + 2 * _TIMEOUT
        while ready := wait([pipe for pipe in pipes if pipe not in results], max(deadline - time.monotonic(), 0)):
            for pipe in ready:
                try:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[pipe] = None if pipes.index(pipe) == may_die else Failure("its process died")
                if isinstance(results[pipe], Failure):
                    deadline = min(deadline, time.monotonic() + _GRACE)
            if len(results) == len(pipes):
                break
        return [results.get(pipe, Failure("it had not finished")) for pipe in pipes]

    def run(self, size, function, *arguments, check=False, backend=None, may_die=None, **options):
        """Returns each rank's `function(group, *arguments, **options)`.

        `size` is a key of MEMBERS, `check` sets PLAIT_CHECK, and `backend` is forced. The rank `may_die` may end its
        own process, and then gives None.
        """
        job = pickle.dumps((size, function, arguments, options, check, backend))
        if not self._processes:
            self._start()
        pipes, reusable = [self._pipes[rank] for rank in MEMBERS[size]], False
        try:
            for pipe in pipes:
                pipe.send_bytes(job)
            results = self._collect(pipes, may_die)
            failures = [f"rank {rank}: {x.description}" for rank, x in enumerate(results) if isinstance(x, Failure)]
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)
            reusable = may_die is None
            return results
        finally:
            if not reusable:
                self.stop()
