"""The demo's stacks as the soak serves them: both with a ring, and Kimi with its attention in the absorbed form."""

from plait.cli.demo import stacks
from plait.cli.demo.stacks import AttentionLayer, Projection
from tests.support import ON_HOPPER

LATENT, ROPE = 512, 64


class LatentLayer(AttentionLayer):
    """All heads share one row for each token. It is the key, and its first columns are the value."""

    kv_heads, key_dim, value_dim = 1, ROPE, LATENT  # of the two caches

    def __init__(self, weights, heads):
        self._in = Projection(weights, weights.hidden, heads * (LATENT + ROPE), LATENT + ROPE)
        self._out = Projection(weights, heads * LATENT, weights.hidden)

    def __call__(self, x, mixers):
        q, k = (part.unflatten(1, (-1, LATENT + ROPE)) for part in self._in(x))
        return self._out(mixers.attend(self, q, k, k[..., :LATENT]).flatten(1))[0]


class Qwen(stacks.Qwen):
    replay_ring = 8


class Kimi(stacks.Kimi):
    replay_ring = 16

    def __init__(self, device):
        super().__init__(device, hidden=2048 if ON_HOPPER else 128)  # the Hopper kernel takes only wide rows

    def _attention(self, weights):
        return LatentLayer(weights, heads=12 if ON_HOPPER else 2)
