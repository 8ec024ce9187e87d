"""Which keys travel, and how far.

Each hop goes to the next rank. A rank sends only the keys that another sees, those with the furthest to go first. So
what a later rank passes on is always the start of what it received, and nothing is copied on the way.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from plait.distributed.layouts import Pieces
from plait.distributed.ring.runs import Mask, Run, Scope, by_scope, runs_of, seen


class Parcel(NamedTuple):
    keys: Run  # among the rows of the rank that they start from
    hops: int  # to the last rank that sees them


def _parcels(keys: Run, onward: Sequence[dict[Scope, list[Run]]], mask: Mask) -> Iterator[Parcel]:
    """`onward` has the queries of the ranks one hop away, two hops away, and so on."""
    unclaimed = [keys]
    for hops in range(len(onward), 0, -1):
        for queries in onward[hops - 1].get(keys.scope, ()):
            rest = []
            for run in unclaimed:
                if (wanted := seen(queries, run, mask)).size > 0:
                    yield Parcel(wanted, hops)
                    rest += [run.part(run.start, wanted.start), run.part(wanted.stop, run.stop)]
                else:
                    rest.append(run)
            unclaimed = [run for run in rest if run.size]
        if not unclaimed:
            return


def cargoes(pieces: Pieces, mask: Mask) -> list[list[Parcel]]:
    """What sets out from each rank."""
    held = [by_scope(runs_of(own, mask)) for own in pieces]
    holders = Counter(chain.from_iterable(held))
    found = []
    for rank, own in enumerate(held):
        onward = held[rank + 1 :] + held[:rank]
        shared = [run for scope, runs in own.items() if holders[scope] > 1 for run in runs]
        parcels = [parcel for run in shared for parcel in _parcels(run, onward, mask)]
        found.append(sorted(parcels, key=lambda parcel: (-parcel.hops, parcel.keys.row)))
    return found


def carried(cargo: Sequence[Parcel], hop: int) -> list[Run]:
    """The keys that make the cargo's `hop`-th hop, counted from 1, with their rows in the message."""
    runs: list[Run] = []
    for keys, hops in cargo:
        if hops < hop:
            break
        if runs and (runs[-1].scope, runs[-1].stop) == (keys.scope, keys.start):
            runs[-1] = runs[-1]._replace(stop=keys.stop)
        else:
            runs.append(keys._replace(row=runs[-1].rows.stop if runs else 0))
    return runs


def bytes_sent(pieces: Pieces, mask: Mask, token_bytes: int) -> list[int]:
    """What each rank sends in one call. `token_bytes` is the size of a token's k and v, times a dense batch's rows."""
    sent = [0] * len(pieces)
    for source, cargo in enumerate(cargoes(pieces, mask)):
        for keys, hops in cargo:
            for sender in range(source, source + hops):
                sent[sender % len(pieces)] += keys.size * token_bytes
    return sent
