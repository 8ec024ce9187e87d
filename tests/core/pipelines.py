"""Finds a race that Triton 3.6 and 3.8 leave in a pipelined loop on Hopper.

A product runs on while the loop fetches later tiles, so its operands need a spare buffer. A tile that also feeds plain
arithmetic gets none, and the fetch overwrites what the tensor cores still read.
"""

import re
from collections import Counter


def overwrites_an_operand(ttgir):
    """Whether a copy finds no spare buffer, while a product that reads those buffers may be running."""
    owners, spare, being_read = {}, Counter(), set()
    for number, line in enumerate(ttgir.splitlines()):
        names = re.findall(r"%[\w.$-]+", line)
        defined, used = (names[0], names[1:]) if line.lstrip().startswith("%") else (None, names)
        buffers = {owners[name] for name in used if name in owners}
        owners.pop(defined, None)  # names recur in other regions
        if allocation := re.search(r"ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x", line):
            owners[defined], spare[number] = number, int(allocation[1])
        elif "ttg.memdesc_" in line and buffers:
            (owners[defined],) = buffers
        elif "ttng.warp_group_dot " in line and "isAsync = true" in line:
            being_read |= buffers
        elif "ttng.warp_group_dot_wait" in line and "pendings = 0" in line:
            being_read.clear()
        elif "ttg.async_copy_global_to_local" in line:
            spare.subtract(buffers)  # the copies before the loop, and then the one in it
            if any(spare[buffer] < 0 for buffer in buffers & being_read):
                return True
    return False
