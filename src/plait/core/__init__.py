"""What the op families share: argument checks, errors, backend choice and launching."""
