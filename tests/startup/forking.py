"""Really compiles a few small kernels for a GPU that is not here, and prints what happened. Run by test_warmup.py."""

import json
import os
from unittest import mock

import torch
import triton

import plait
from plait.delta.portable.norm import _norm_kernel
from plait.startup.warmup import compile_rehearsed
from tests.core.offline import empty, offline


def rehearse(sizes):
    for size in sizes:
        for rows in (3, 5):
            plait.gated_norm(empty(rows, size), empty(rows, size), empty(size))


def attempt(sizes, child_dies=False):
    """(kernels, those that were not cached, those that this process built)"""
    built, parent = [], os.getpid()
    _norm_kernel.device_caches.clear()

    def listen(cache_hit, **details):
        built.extend([] if cache_hit else [os.getpid()])

    make_ir = triton.compiler.ASTSource.make_ir

    def make_or_die(*arguments):
        if child_dies and os.getpid() != parent:
            os._exit(1)
        return make_ir(*arguments)

    with (
        mock.patch.object(triton.knobs.compilation, "listener", listen),
        mock.patch.object(triton.compiler.ASTSource, "make_ir", make_or_die),
    ):
        kernels, compiled = compile_rehearsed(lambda: rehearse(sizes), torch.device("cpu"), 2, progress=True)
    return len(kernels), compiled, len(built)


if __name__ == "__main__":
    with offline("sm90"):
        print(json.dumps([attempt((16, 32, 64)), attempt((16, 32, 64)), attempt((16, 8), child_dies=True)]))
