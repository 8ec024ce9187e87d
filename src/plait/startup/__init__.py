"""`plait.warmup`: compiles a model's kernels before its first request."""
