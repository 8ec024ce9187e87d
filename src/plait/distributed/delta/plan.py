"""Works out on the host what a rank runs, sends, folds and gets back.

Each head is folded by one rank. A rank's message is [heads, rows, key_dim], with its pieces' B and then their M, so the
part for each folder is one stretch of it. The replies make up [heads, entries, value_dim, key_dim]: the final states if
they are wanted, and then the state before each of the rank's pieces that continues a sequence.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from plait.distributed.delta.calls import Place, Span, Step
from plait.distributed.layouts import Piece, even_sizes
from plait.distributed.requests import Requests, table

SPAN_TOKENS = 512  # that one program corrects, for one read of the state


class Problem(NamedTuple):
    """What a plan depends on, besides the requests."""

    heads: int
    value_dim: int
    key_dim: int
    pooled: bool
    returns_finals: bool


class Roles(NamedTuple):
    """Some of a rank's pieces, in order."""

    with_state: list[Piece]  # those that send B
    with_transition: list[Piece]  # those that send M too
    continuing: list[Piece]  # those that get the state before them


class Splits(NamedTuple):
    """The rows that an all-to-all sends to each rank, and takes from each."""

    sent: list[int]
    received: list[int]


def _roles(requests: Requests, held: list[Piece], returns_finals: bool) -> Roles:
    with_state = [piece for piece in held if returns_finals or not requests.ends(piece)]
    return Roles(with_state, [piece for piece in with_state if piece.start], [piece for piece in held if piece.start])


def _numbers(pieces: Sequence[Piece], among: Sequence[Piece]) -> list[int]:
    """Where each piece is in `among`, or -1."""
    numbers = {piece: number for number, piece in enumerate(among)}
    return [numbers.get(piece, -1) for piece in pieces]


def _selection(pieces: Sequence[Piece], among: Sequence[Piece], requests: Requests) -> Tensor | slice:
    return slice(None) if len(pieces) == len(among) else table(_numbers(pieces, among), requests.device)


class Plan:
    def __init__(self, requests: Requests, problem: Problem) -> None:
        self.requests, self.problem = requests, problem
        roles = [_roles(requests, held, problem.returns_finals) for held in requests.pieces]
        finished = [number for number, length in enumerate(requests.lengths) if length and problem.returns_finals]
        self.finished = table(finished, requests.device)
        self.travels = any(role.with_state for role in roles)
        self._plan_runs(roles[requests.rank])
        self._plan_fold(roles)

    def _plan_runs(self, role: Roles) -> None:
        requests, own, device = self.requests, self.requests.own, self.requests.device
        kept = own if self.problem.pooled else role.with_state
        self.kept, self.continuing = len(kept), len(role.continuing)
        self.slots = table(_numbers(own, kept), device)
        self.starts = table([not piece.start for piece in own], device).bool()
        self.sent_states = _selection(role.with_state, kept, requests)
        self.sent_transitions = _selection(role.with_transition, role.continuing, requests)

        # The second pass ends with the last piece that needs it. It starts at the first token even so: another start
        # would change the alignment of g and beta, and compile another kernel.
        numbers = _numbers(own, role.continuing)
        self.second_requests = max((place + 1 for place, number in enumerate(numbers) if number >= 0), default=0)
        self.second_tokens = sum(piece.size for piece in own[: self.second_requests])
        self.second_slots = table(numbers[: self.second_requests], device)
        spans = [
            Span(row, first + done, min(SPAN_TOKENS, piece.size - done), place, number)
            for place, (piece, (row, first), number) in enumerate(zip(own, requests.places, numbers, strict=True))
            for done in range(0, piece.size if number >= 0 else 0, SPAN_TOKENS)
        ]
        self.spans = table(spans, device)

    def _plan_fold(self, roles: list[Roles]) -> None:
        (heads, value_dim, key_dim, _, returns_finals), rank = self.problem, self.requests.rank
        shares, finals = even_sizes(heads, len(roles)), len(self.finished)
        rows = [len(role.with_state) * value_dim + len(role.with_transition) * key_dim for role in roles]
        entries = [finals + len(role.continuing) for role in roles]
        self.folded_heads, self.entries = shares[rank], entries[rank]
        self.maps = Splits([share * rows[rank] for share in shares], [shares[rank] * count for count in rows])
        self.replies = Splits([shares[rank] * count for count in entries], [share * entries[rank] for share in shares])

        first_rows, first_entries = (list(accumulate(x, initial=0)) for x in (self.maps.received, self.replies.sent))
        replies = {
            (piece.sequence, piece.start): Place(first_entries[holder] + finals + number, entries[holder])
            for holder, role in enumerate(roles)
            for number, piece in enumerate(role.continuing)
        }
        chains: defaultdict[int, dict[int, Step]] = defaultdict(dict)
        for holder, role in enumerate(roles):
            transitions = first_rows[holder] + len(role.with_state) * value_dim
            for number, piece in enumerate(role.with_state):
                reply = replies.get((piece.sequence, piece.stop), Place(-1, 0))
                step = Step(first_rows[holder] + number * value_dim, transitions, rows[holder], *reply)
                chains[piece.sequence][piece.start] = step
                transitions += key_dim if piece.start else 0
        ordered = [[chain[start] for start in sorted(chain)] for _, chain in sorted(chains.items())]
        places = [Place(first_entries[holder], count) for holder, count in enumerate(entries) if returns_finals]
        self.steps = table([step for chain in ordered for step in chain], self.requests.device)
        self.chains = table([0, *accumulate(map(len, ordered))], self.requests.device)
        self.finals = table(places, self.requests.device)
