"""Bad arguments to the delta rule and its convolution are refused before anything is written or travels."""

import re

import pytest
import torch

import plait
from plait import distributed
from plait.distributed import Sharding
from tests.delta import cases
from tests.distributed import sharded
from tests.distributed.sharded import without
from tests.support import ints

LENGTHS = [9, 4]


def changed(**changes):
    return lambda case: case | {name: change(case.get(name)) for name, change in changes.items()}


def resharded(case):
    """Another sharding, in which every rank has as many tokens as before."""
    return case | {"sharding": Sharding(LENGTHS[::-1], group=case["sharding"].group)}


def reshaped(names, change):
    return changed(**dict.fromkeys(names, change))


POOL_MISTAKES = {
    "slots has shape [1], but must be [requests] with requests = 2 as in sharding": changed(slots=lambda x: x[:1]),
    "slots[1] is 7, but state has 4 slots": changed(slots=lambda x: ints([0, 7])),
    "slots[0] and slots[1] are both 3": changed(slots=lambda x: ints([3, 3])),
    "state is written, but is an expanded view": changed(state=lambda x: x[:1].expand_as(x)),
    "slots is given, but state is not": lambda case: without(case, "state"),
    "which is packed, but there is no sharding": lambda case: without(case, "sharding"),
}
POOL_DISAGREEMENTS = {
    "sharding": resharded,
    "whether there is a state": lambda case: without(case, "state", "slots", "has_state"),
    "which sequences are padding": changed(slots=lambda x: ints([1, -1])),
    "has_state": changed(has_state=torch.logical_not),
}
MISTAKES = {
    "delta_prefill": POOL_MISTAKES
    | {
        "q has 3 tokens, but sharding gives rank": reshaped(sharded.PER_TOKEN[:5], lambda x: x[:3]),
        "pass state.transpose(-1, -2)": changed(state=lambda x: x.mT),
        "out is written, but overlaps v": lambda case: case | {"out": case["v"].view(2, -1, 40).transpose(0, 1)},
        "beta_gate is 'tanh'": changed(beta_gate=lambda _: "tanh"),
    },
    "causal_conv": POOL_MISTAKES
    | {
        "x has 3 tokens, but sharding gives rank": changed(x=lambda x: x[:3]),
        "state holds 2 inputs, but a width of 4 needs 3": changed(state=lambda x: x[..., :2]),
        "pass weight.squeeze(1)": changed(weight=lambda x: x[:, None]),
    },
}
DISAGREEMENTS = {
    "delta_prefill": POOL_DISAGREEMENTS
    | {
        "the dtype": reshaped("qkv", torch.Tensor.float),
        "the shape of a token of v": changed(v=lambda x: x[..., :8], state=lambda x: x[:, :, :8]),
        "the shape of a token of g": changed(g=lambda x: x[..., None].expand(-1, -1, 24)),
        "scale": changed(scale=lambda _: 2),
        "update_state": changed(update_state=lambda _: False),
    },
    "causal_conv": POOL_DISAGREEMENTS
    | {
        "the shape of weight": changed(weight=lambda x: x[:, 1:]),
        "the history of state": changed(state=lambda x: torch.cat([x, x], 2)),
        "activation": changed(activation=lambda _: None),
    },
}


def good_case(group, name):
    case = cases.prefill_case("gdn", LENGTHS) if name == "delta_prefill" else cases.conv_case(LENGTHS)
    sharding = sharded.sharding_of(case, group, "contiguous")
    return sharded.local_case(case, sharding) | {"sharding": sharding, "group": group}


def refusal(name, case):
    before = cases.cloned(case)
    with pytest.raises(plait.InputError, match=f"^distributed.{name}: ") as raised:
        getattr(distributed, name)(**case)
    cases.assert_unchanged(case, before)
    return str(raised.value)


def one_rank_errs(group, name, valid_alone):
    """Afterwards the group still works."""
    case, errs, changes = good_case(group, name), group.rank() == 1, DISAGREEMENTS if valid_alone else MISTAKES
    messages = {key: refusal(name, change(case) if errs else case) for key, change in changes[name].items()}
    getattr(distributed, name)(**case)
    return messages


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_mistake_is_an_error_on_all(ranks, name):
    for messages in ranks.run(3, one_rank_errs, name, valid_alone=False, check=True):
        for phrase, message in messages.items():
            assert re.search(f"on rank 1, .*{re.escape(phrase)}", message)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_so_is_a_disagreement(ranks, name):
    for messages in ranks.run(3, one_rank_errs, name, valid_alone=True, check=True):
        for fact, message in messages.items():
            assert re.search(
                f": {fact} must be the same on every rank, but is .* on ranks 0, 2, and .* rank 1", message
            )


def all_ranks_err(group, name):
    return {phrase: refusal(name, change(good_case(group, name))) for phrase, change in MISTAKES[name].items()}


@pytest.mark.parametrize("name", MISTAKES)
def test_without_plait_check_each_rank_checks_its_own(ranks, name):
    for phrase, message in ranks.run(2, all_ranks_err, name, backend="torch")[0].items():
        assert phrase in message
