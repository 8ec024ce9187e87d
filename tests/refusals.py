"""Tables of bad arguments, and the check that each is refused before anything is written."""

import re

import pytest
import torch

import plait
from tests.layouts import same_bits


def by_message(rows):
    """Parametrises a test by rows of (the arguments to change, part of the message)."""
    return pytest.mark.parametrize(("change", "message"), rows, ids=[message[:40] for _, message in rows])


def assert_refused(function, arguments, message):
    tensors = [x.detach() for x in arguments.values() if torch.is_tensor(x) and not x.is_meta]
    before = [x.clone() for x in tensors]
    with pytest.raises(plait.InputError, match=f"^{function.__name__}: .*{re.escape(message)}"):
        function(**arguments)
    assert all(map(same_bits, tensors, before))
