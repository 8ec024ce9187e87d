"""What the current GPU can do at best, and so the least time that a case can take."""

from dataclasses import dataclass

import torch

from plait.bench.timing import time_graph


@dataclass(frozen=True)
class Card:
    name: str
    terabytes_per_s: float
    teraflops_per_s: float  # dense bf16
    launch_us: float  # an empty kernel in a graph
    measured: bool = False  # in this run, not taken from the table

    def floor_us(self, nbytes: int, flops: int) -> float:
        return max(nbytes / self.terabytes_per_s / 1e6, flops / self.teraflops_per_s / 1e6, self.launch_us)


# Fixed ceilings keep floors comparable between runs. Variants such as PCIe and NVL have other names, and are measured.
KNOWN_CARDS = (Card("NVIDIA H200", 4.29, 793, 1.5), Card("NVIDIA H100 80GB HBM3", 3.0, 793, 1.5))


def measure_card() -> Card:
    """Times an in-place update of 1 GiB, an 8192^3 matmul on random data, and a graph of tiny kernels."""
    side, launches = 8192, 16
    large, square = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((1 << 29,), (side, side)))
    tiny = large[:1]
    return Card(
        torch.cuda.get_device_name(),
        terabytes_per_s=2 * large.nbytes / time_graph(large.neg_) / 1e6,
        teraflops_per_s=2 * side**3 / time_graph(lambda: square @ square) / 1e6,
        launch_us=time_graph(lambda: [tiny.neg_() for _ in range(launches)]) / launches,
        measured=True,
    )


def current_card() -> Card:
    name = torch.cuda.get_device_name()
    return next((card for card in KNOWN_CARDS if card.name == name), None) or measure_card()
