"""The delta rule in Gluon, for Hopper."""
