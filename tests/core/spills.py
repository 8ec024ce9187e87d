"""The most bytes that each kernel of a Hopper call may spill. `python -m tests.core.offline_gluon` prints them."""

# case: (on Triton 3.6, on later versions), each in the order in which a first call launches or compiles its kernels
SPILLS = {
    "gdn, split": ([0, 16, 0, 0, 16, 16, 0, 0], [0, 16, 0, 0, 16, 16, 0, 0]),
    "gdn, fp16, states": ([0, 24, 24, 24, 0, 24], [0, 16, 16, 16, 0, 16]),
    "bounded kda, split": ([0, 0, 0, 0, 0, 4, 0, 0], [0, 0, 0, 0, 0, 8, 0, 0]),
    "unbounded kda": ([0, 0, 0, 8, 0, 0], [0, 0, 0, 36, 0, 0]),
    "bounded kda, fp16, states": ([0, 0, 0, 20, 0, 20], [0, 0, 0, 24, 0, 24]),
    "fused step, no slots": ([0], [0]),
    "bare step": ([0], [0]),
    "bf16 step by slot": ([0], [0]),
    "bf16 step on a ring": ([0], [0]),
    "fused step on a ring": ([0], [0]),
    "chain, bf16, no slots": ([0, 0], [0, 0]),
    "fused tree on a ring": ([0, 0], [0, 0]),
    "dense attention": ([0, 0, 0], [0, 0, 0]),
    "chained prefill, fp8, every option": ([0, 32, 0, 0], [0, 52, 0, 0]),
    "fp8 decode in segments": ([0, 0, 0, 16, 0, 0], [0, 0, 0, 28, 0, 0]),
    "latent decode": ([0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]),
    "residual": ([0], [0]),
    "premixed residual": ([0], [0]),
    "residual spread": ([0], [0]),
}
