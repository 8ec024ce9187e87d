"""Runs Transformers models on plait. Importing this also registers `attn_implementation="plait"`."""

from plait.hosts.transformers.switch import disable, enable

__all__ = ["disable", "enable"]
