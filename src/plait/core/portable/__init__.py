"""What the Triton kernels share. Importing it imports Triton."""
