"""The most bytes that each kernel of a Hopper prefill may spill. `python -m tests.core.offline_gluon` prints them."""

# case: (on Triton 3.6, on later versions), each in the order of the launches
SPILLS = {
    "gdn, split": ([0, 152, 396, 192], [0, 188, 380, 256]),
    "bounded kda, split": ([0, 244, 396, 372], [0, 384, 380, 632]),
    "unbounded kda": ([0, 1704], [0, 1760]),
    "bounded kda, fp16, states": ([0, 388], [0, 496]),
}
