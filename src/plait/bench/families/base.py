"""What every case offers, and how a contender's result on it is checked."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from plait.bench.peers import PEERS, PLAIT
from plait.core.trees import tensors_in

LAYERS = 16  # a short kernel runs for this many layers in one graph, on buffers that take turns
PLAIT_TOLERANCE = 1e-2  # the relative L2 error that plait promises in bf16
PEER_TOLERANCE = 5e-2  # a peer is refused only for computing something else

Inputs = TypeVar("Inputs", bound=tuple)
Step = Callable[[int], Any]  # runs one layer, and returns what the case's `sample` takes
Sample = dict[str, Tensor]


class WrongResult(Exception):
    """A result is too far from the reference to be worth timing."""

    def __init__(self, part: str, error: float, tolerance: float) -> None:
        problem = f"a relative error of {error:.3g}, above {tolerance}" if error < torch.inf else "NaN or infinity"
        super().__init__(f"{part} has {problem}")
        self.error = error


@dataclass(frozen=True)
class TwoPasses:
    """A step that a server splits: every layer runs the first part before any runs the second."""

    first: Step
    second: Callable[[range], None]  # for these layers

    def __call__(self, layer: int) -> Any:
        result = self.first(layer)
        self.second(range(layer, layer + 1))
        return result


class Random:
    """The same draws every time, so that all contenders get the same inputs."""

    def __init__(self, device: str, seed: int = 0) -> None:
        self._where: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, **self._where)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, **self._where)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, **self._where).int()


def spread(size: int) -> list[int]:
    """The first, middle and last index."""
    return sorted({0, size // 2, size - 1})


class Runnable(Protocol):
    """One contender, ready to run on one benchmark."""

    @property
    def mode(self) -> str:
        """Which of several ways the contender took, if it has any."""

    @property
    def step(self) -> Step: ...

    def run(self) -> None: ...

    def check(self) -> float: ...


class Benchmark(ABC):
    """A row of the results. Subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def family(self) -> str: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The least that one layer reads and writes."""

    @property
    def flops(self) -> int:
        """One layer's work on the tensor cores."""
        return 0

    @property
    def qkv_bytes(self) -> int | None:
        """The size of q, k and v, in a family whose scratch memory is measured against it."""
        return None

    @property
    def layers(self) -> int:
        return 1

    @abstractmethod
    def has(self, contender: str) -> bool:
        """Whether the contender has kernels for it."""

    @abstractmethod
    def build(self, contender: str = PLAIT, device: str = "cuda") -> Runnable: ...


class Case(Benchmark, Generic[Inputs]):
    """One problem size of one kind of layer."""

    @abstractmethod
    def inputs(self, device: str) -> Inputs: ...

    @abstractmethod
    def plait_step(self, x: Inputs) -> Step: ...

    @abstractmethod
    def expected(self, x: Inputs, layer: int) -> Sample:
        """The right values of a few parts of the result. Leaves `x` alone."""

    @abstractmethod
    def sample(self, x: Inputs, layer: int, result: Any) -> Sample:
        """The same parts of a contender's result."""

    def has(self, contender: str) -> bool:
        return contender == PLAIT or self.family in PEERS[contender].adapters

    def peer_inputs(self, x: Inputs) -> Inputs:
        """`x` in the form that peers take. Converting it is no part of their time."""
        return x

    def peer_step(self, peer: str, x: Inputs) -> Step:
        return PEERS[peer].adapter(self.family)(self, self.peer_inputs(x))

    def build(self, contender: str = PLAIT, device: str = "cuda") -> "Work":
        x = self.inputs(device)
        if contender == PLAIT:
            return Work(self, device, x, self.plait_step(x), PLAIT_TOLERANCE)
        return Work(self, device, x, self.peer_step(contender, x), PEER_TOLERANCE)


@functools.cache
def _expected(case: Case, device: str, layer: int) -> Sample:
    return case.expected(case.inputs(device), layer)


@dataclass
class Work:
    """One contender, ready to run on one case."""

    case: Case
    device: str
    inputs: Any
    step: Step
    tolerance: float
    mode: str = ""

    @torch.no_grad()
    def run(self) -> None:
        """Runs all of the case's layers."""
        step, layers = self.step, range(self.case.layers)
        first = step.first if isinstance(step, TwoPasses) else step
        for layer in layers:
            first(layer)
        if isinstance(step, TwoPasses):
            step.second(layers)

    @torch.no_grad()
    def check(self) -> float:
        """Returns the largest relative L2 error of any sampled part, or raises WrongResult."""
        self.step(0)  # a peer that tunes in its first call updates the state once for each trial
        errors = []
        for layer in sorted({self.case.layers // 2, self.case.layers - 1}):
            expected = _expected(self.case, self.device, layer)
            self._restore_inputs()
            result = self.step(layer)
            if not all(tensor.isfinite().all() for tensor in tensors_in(result)):
                raise WrongResult("the result", torch.inf, self.tolerance)
            for part, actual in self.case.sample(self.inputs, layer, result).items():
                wanted = expected[part].double()
                errors.append(
                    ((actual.double() - wanted).norm() / wanted.norm()).nan_to_num(torch.inf, torch.inf).item()
                )
                if errors[-1] > self.tolerance:
                    raise WrongResult(part, errors[-1], self.tolerance)
        return max(errors)

    def _restore_inputs(self) -> None:
        for used, fresh in zip(tensors_in(self.inputs), tensors_in(self.case.inputs(self.device)), strict=True):
            used.copy_(fresh)
