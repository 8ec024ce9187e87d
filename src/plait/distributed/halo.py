"""Works out on the host which inputs of a convolution each rank needs from which.

A piece needs the `halo` inputs before it, and a pool each sequence's last `history`. Short pieces spread either over
several ranks, so they are followed token by token.
"""

from bisect import bisect_right
from collections import defaultdict

from plait.distributed.layouts import Piece
from plait.distributed.requests import Requests, boundaries, table

Token = tuple[int, int]  # a sequence, and a position in it


def _before(sequence: int, stop: int, count: int) -> list[Token]:
    return [(sequence, position) for position in range(max(0, stop - count), stop)]


class HaloPlan:
    """`history` is 0 without a pool."""

    def __init__(self, requests: Requests, halo: int, history: int) -> None:
        self.requests, self.halo, rank, device = requests, halo, requests.rank, requests.device
        self._holders: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for holder, held in enumerate(requests.pieces):
            for number, piece in enumerate(held):
                self._holders[piece.sequence].append((piece.start, holder, number))
        for holders in self._holders.values():
            holders.sort()

        tails = [_before(sequence, length, history) for sequence, length in enumerate(requests.lengths)]
        for_pool = self._by_holder([token for tail in tails for token in tail])
        for_pieces = [
            self._by_holder([token for piece in held for token in self._halo_of(piece)]) for held in requests.pieces
        ]
        self.travels = bool(for_pool) or any(for_pieces)

        sent = [sorted(for_pool[rank] | needs[rank]) for needs in for_pieces]
        received = [sorted(for_pool[holder] | for_pieces[rank][holder]) for holder in range(len(sent))]
        self.sent_splits, self.received_splits = list(map(len, sent)), list(map(len, received))
        places = [self._own_place(token) for tokens in sent for token in tokens]
        self.sent_rows, self.sent_tokens = (table([place[axis] for place in places], device) for axis in range(2))

        rows = {token: row for row, token in enumerate(token for tokens in received for token in tokens)}
        self.tails = table([rows[token] for tail in tails for token in tail], device)
        self.tail_boundaries = boundaries(list(map(len, tails)), device)
        # Each piece's halo, in the received rows and then `halo` rows for each piece from before its sequence.
        windows = [
            rows[piece.sequence, position] if position >= 0 else len(rows) + (number + 1) * halo + position
            for number, piece in enumerate(requests.own)
            for position in range(piece.start - halo, piece.start)
        ]
        self.windows = table(windows, device).view(len(requests.own), halo)

    def _halo_of(self, piece: Piece) -> list[Token]:
        return _before(piece.sequence, piece.start, self.halo)

    def _find(self, token: Token) -> tuple[int, int, int]:
        """The start of the piece that has it, that piece's rank, and its number there."""
        holders = self._holders[token[0]]
        return holders[bisect_right(holders, token[1], key=lambda holder: holder[0]) - 1]

    def _by_holder(self, tokens: list[Token]) -> defaultdict[int, set[Token]]:
        found = defaultdict(set)
        for token in tokens:
            found[self._find(token)[1]].add(token)
        return found

    def _own_place(self, token: Token) -> tuple[int, int]:
        start, _, number = self._find(token)
        row, first = self.requests.places[number]
        return row, first + token[1] - start
