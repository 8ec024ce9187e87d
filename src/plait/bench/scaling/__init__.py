"""Projects a long prompt's time on many GPUs from one rank's work on one. Run it as a module."""
