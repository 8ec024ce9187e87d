"""The delta rule over one chunk of tokens, as matrix products.

With decay(j, i) = exp(g[j + 1] + ... + g[i]), which scales key channels, and the state S entering the chunk:

    A[i, j] = k[i] . (decay(j, i) * k[j]) for j < i, and P[i, j] likewise with q[i], for j <= i
    (I + beta A) U = beta (V - (K * decay(-1, i)) S^T)
    O  = (Q * decay(-1, i)) S^T + P U
    S' = S * decay(-1, last) + U^T (K * decay(j, last))

Every exponent is a plain sum of log decays, so none is positive and none overflows.
"""

import torch
from torch import Tensor

from plait.delta.eager.tokens import Tokens, sums_after


def _scores_per_head(x: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """x[i] . (decay(j, i) * k[j]) for j <= i, and zero elsewhere, when the decay is the same for all channels."""
    spans = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2)
    return (x @ k.mT * spans.exp()).tril()


def _scores_per_channel(x: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """The same for a decay per channel, by joining blocks on the diagonal in pairs.

    The corner between two blocks has every j before their border and every i after it, so its decay splits there.
    """
    scores = (x * k).sum(-1)[..., None, None]  # [..., blocks, size, size]
    while scores.shape[-3] > 1:
        pairs = (-1, 2, scores.shape[-1])
        g_before, g_after = g.unflatten(-2, pairs).unbind(-3)
        rows = x.unflatten(-2, pairs).select(-3, 1) * g_after.cumsum(-2).exp()
        columns = k.unflatten(-2, pairs).select(-3, 0) * sums_after(g_before).exp()
        first, second = scores.unflatten(-3, (-1, 2)).unbind(-3)
        top, bottom = torch.cat([first, torch.zeros_like(first)], -1), torch.cat([rows @ columns.mT, second], -1)
        scores = torch.cat([top, bottom], -2)
    return scores.squeeze(-3)


def run_chunk(state: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """The outputs and the next state. Operands are [requests, heads, a power of two of tokens, channels]."""
    q, k, v, g, beta = tokens
    scores = _scores_per_head if g.shape[-1] == 1 else _scores_per_channel
    both = torch.stack([q, k])
    q_scores, k_scores = scores(both, k, g)
    decay = g.cumsum(-2).exp()
    q_read, k_read = (both * decay) @ state.mT
    u = torch.linalg.solve_triangular(beta * k_scores, beta * (v - k_read), upper=False, unitriangular=True)
    return q_read + q_scores @ u, state * decay[..., -1:, :] + u.mT @ (k * sums_after(g).exp())
