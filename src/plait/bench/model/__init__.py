"""Whole models: the mixers of a forward pass, and generation in Transformers."""
