"""Triton kernels, a file for each."""
