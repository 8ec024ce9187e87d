"""Attention on Hopper, in Gluon. `attention` has the host code, and docs/hopper-attention.md the design."""
