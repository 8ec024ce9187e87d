"""Attention residuals: a softmax over depth."""
