"""What plait raises and warns. Tracebacks and pickles name each by its public path."""


class InputError(ValueError):
    """An argument is wrong. Nothing has been written."""

    __module__ = "plait"


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call."""

    __module__ = "plait"


class FallbackWarning(RuntimeWarning):
    """A call on a GPU runs on the slow `torch` backend, or a Hopper kernel has not passed its check."""

    __module__ = "plait"
