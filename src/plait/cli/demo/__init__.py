"""`plait demo`: a small serving engine on random-weight hybrid stacks, checked against the reference."""
