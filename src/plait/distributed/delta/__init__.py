"""The delta rule across ranks."""
