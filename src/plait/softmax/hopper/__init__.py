"""Attention on Hopper, in Gluon. docs/hopper-attention.md has the design."""
