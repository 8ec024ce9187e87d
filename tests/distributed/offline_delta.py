"""Compiles the kernels that join a sequence's pieces for GPUs that are not here, and prints what they use."""

import json

import torch

from plait.distributed.delta.calls import CorrectCall, FoldCall, StoreCall
from plait.distributed.delta.portable import correct, fold, store
from tests.core.offline import TARGETS, empty, index, offline, usage


def join(dim=128):
    states, table = empty(2, 4, dim, dim, dtype=torch.float32), index(2, 5).long()
    fold.launch(FoldCall(states.flatten(0, 2), states[0], table, table[0], table, 4))
    correct.launch(CorrectCall(empty(1, 9, 4, dim), empty(1, 9, 4, dim), states, table, table[0]))
    store.launch(StoreCall(states, states.bfloat16(), table[0], index(2), -1))


if __name__ == "__main__":
    used = {}
    for target in TARGETS:
        with offline(target) as launched:
            join()
        used[target] = {kernel.name: usage(kernel) for kernel in launched}
    print(json.dumps(used))
