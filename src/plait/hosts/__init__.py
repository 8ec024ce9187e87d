"""Runs other programs' models on plait. Each host is imported by name, and needs that program installed."""
