"""Errors that carry a drop-in's own name, with the exception types that its callers expect."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

from plait.core.errors import InputError


def fail_as(kind: type[Exception], function: str, problem: str, fix: str) -> NoReturn:
    raise kind(f"{function}: {problem}: {fix}")


def refuse(function: str, fix: str, **options: object) -> None:
    """Raises NotImplementedError for the first of `options` that is in use."""
    for name, value in options.items():
        if value is not None and value is not False:
            fail_as(NotImplementedError, function, f"{name} is not supported", fix)


@contextmanager
def on_behalf_of(function: str, aliases: Mapping[str, str], kind: type[Exception] = InputError) -> Iterator[None]:
    """Restates a native op's InputError. `aliases` maps its argument names to those that the caller used."""
    try:
        yield
    except InputError as error:
        message = str(error).partition(": ")[2]
        # Axis names in brackets are not arguments.
        words = set(re.findall(r"\w+", re.sub(r"\[.*?\]", "", message)))
        notes = [f"{native} is {theirs} here" for native, theirs in aliases.items() if native in words]
        raise kind(f"{function}: {message}" + (f" ({', '.join(notes)})" if notes else "")) from None
