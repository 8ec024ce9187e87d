"""Routes a loaded Transformers model's softmax, delta-rule and convolution calls through plait."""

from plait.hosts.transformers.switch import disable, enable

__all__ = ["disable", "enable"]
