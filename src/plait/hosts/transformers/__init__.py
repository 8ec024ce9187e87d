"""Runs Transformers models on plait. Importing this also registers `attn_implementation="plait"`."""

try:
    from plait.hosts.transformers.switch import disable, enable
except ImportError as error:
    if (error.name or "").partition(".")[0] != "transformers":
        raise
    message = f"{__name__} needs Transformers 5.17 or later ({error}): pip install 'transformers>=5.17'"
    raise type(error)(message, name=error.name) from error

__all__ = ["disable", "enable"]
