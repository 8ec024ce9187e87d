"""What plait raises and warns."""


class InputError(ValueError):
    """An argument is wrong. Nothing has been written."""


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call."""


class FallbackWarning(RuntimeWarning):
    """A call on a GPU runs on the slow `torch` backend, or a Hopper kernel has not passed its check."""
