"""Shows a rank's pieces to the ops of one device, each as a request of its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from plait.core.checks import Dims
from plait.distributed.layouts import Piece, Pieces
from plait.distributed.sharding import Sharding, cached


def table(rows: Sequence[Any], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device=device)


def boundaries(sizes: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)


class Requests:
    """A sharding as one of its ranks sees it. Each of a dense batch's `rows` counts as a sequence."""

    def __init__(self, lengths: Sequence[int], pieces: Pieces, rank: int, rows: int, device: torch.device) -> None:
        self.lengths, self.rank, self.device = list(lengths) * rows, rank, device
        self.pieces = [
            [Piece(row + sequence, start, stop) for row in range(rows) for sequence, start, stop in held]
            for held in pieces
        ]
        self.own = self.pieces[rank]
        self.sequences = table([piece.sequence for piece in self.own], device)
        self.numbers = table(range(len(self.own)), device)
        sizes = [piece.size for piece in self.own]
        # Packing rows may copy them, so it is only for those that hold several pieces.
        self.cu_seqlens = None if rows > 1 and len(self.own) == rows else boundaries(sizes, device)
        # The row and first token of each own piece, in a tensor that `arrange` gave.
        self.places = [
            (number, 0) if self.cu_seqlens is None else (0, first)
            for number, first in enumerate(list(accumulate(sizes, initial=0))[:-1])
        ]

    def arrange(self, x: Tensor) -> Tensor:
        """x [batch, tokens, ...] as it goes with `cu_seqlens`. That is a view, unless rows to pack have gaps."""
        return x if self.cu_seqlens is None else x.flatten(0, 1).unsqueeze(0)

    def ends(self, piece: Piece) -> bool:
        return piece.stop == self.lengths[piece.sequence]


def bind_requests(dims: Dims, name: str, rows: int, sharding: Sharding | None) -> list[int]:
    """Binds `requests` to the whole batch's, and returns their lengths. Without a sharding, 1 stands in."""
    lengths = ([1] if sharding is None else list(sharding.lengths)) * rows
    dims.bind("requests", len(lengths), name if sharding is None or rows != 1 else "sharding")
    return lengths


def requests_of(sharding: Sharding, rows: int, device: torch.device) -> Requests:
    arguments = sharding.lengths, sharding.pieces, sharding.rank, rows, device
    return cached(sharding, ("requests", rows, device), lambda: Requests(*arguments))
