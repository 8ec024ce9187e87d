"""Proposes trees of draft tokens that are right to a chosen depth, and finds the path that the model accepts."""

import functools

import torch

from plait.cli.demo.mixers import Alone
from plait.cli.demo.stacks import VOCABULARY, Stack

# Draft 0 is the request's latest token. Two branches of three guesses grow from it.
PARENTS = (-1, 0, 0, 1, 2, 3, 4)
BRANCHES = ((1, 3, 5), (2, 4, 6))
DEPTH = 1 + len(BRANCHES[0])


def path_to(draft: int) -> list[int]:
    return [] if draft < 0 else [*path_to(PARENTS[draft]), draft]


@functools.lru_cache(maxsize=256)
def _guess(stack: Stack, tokens: tuple[int, ...]) -> int:
    """The draft model is the stack itself in float64, so it is wrong only on purpose or at a near tie."""
    return int(stack.logits(list(tokens), Alone(), torch.float64)[-1].argmax())


def propose(stack: Stack, tokens: list[int], right: int, branch: int) -> list[int]:
    """A token for each draft. The first `right` guesses of one branch are right."""
    drafts, known = [(tokens[-1] + draft) % VOCABULARY for draft in range(len(PARENTS))], tuple(tokens)
    for draft in BRANCHES[branch][:right]:
        drafts[draft] = _guess(stack, known)
        known += (drafts[draft],)
    return drafts


def accept(drafts: list[int], likeliest: list[int]) -> list[int]:
    """The longest path on which each draft is the token that the model finds likeliest after its parent."""
    paths = map(path_to, range(len(PARENTS)))
    return max((path for path in paths if all(drafts[at] == likeliest[PARENTS[at]] for at in path[1:])), key=len)
