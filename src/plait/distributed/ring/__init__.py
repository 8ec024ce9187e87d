"""Softmax attention over ranks: queries stay where they are, and keys and values go round a ring."""
