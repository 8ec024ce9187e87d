"""The `torch` backend: vectorised, in fp32, on any device. It reads lengths and slots on the host."""
