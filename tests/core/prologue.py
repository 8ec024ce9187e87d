"""Finds a race that Triton 3.6 leaves before `warp_specialize`.

The partitions' arguments go through shared memory, where a reduction's scratch may have been, and with no barrier. A
fast warp can then overwrite what a slow one has yet to read.
"""

import re

_CLEAN, _READ, _OVERWRITTEN = range(3)


def races_to_specialise(ptx):
    """Whether a path reads shared memory, writes it and starts the partitions, with no barrier on the way."""
    lines = [line.strip() for line in ptx.splitlines()]
    labels = {line.split(":")[0]: number for number, line in enumerate(lines) if re.match(r"\$L__BB\w+:", line)}
    paths, seen = [(0, _CLEAN)], set()
    while paths:
        number, state = path = paths.pop()
        if path in seen or number == len(lines):
            continue
        seen.add(path)
        line = lines[number]
        if re.search(r"barrier\.sync\s+1;", line):  # the one that all partitions share
            if state == _OVERWRITTEN:
                return True
            continue
        if re.search(r"\bbar(rier)?\.sync", line):
            state = _CLEAN
        elif re.search(r"\b(ld\.shared|ldmatrix)", line):
            state = max(state, _READ)
        elif re.search(r"\bst\.shared", line) and state == _READ:
            state = _OVERWRITTEN
        if branch := re.search(r"\bbra\S*\s+(\$L__BB\w+)", line):
            paths.append((labels[branch[1]], state))
        if line.startswith("@") or not (branch or line == "ret;"):
            paths.append((number + 1, state))
    return False
