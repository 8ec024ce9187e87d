"""Softmax attention over dense, packed and paged keys."""
