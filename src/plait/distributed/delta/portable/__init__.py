"""The Triton kernels that join the pieces of a sequence."""
