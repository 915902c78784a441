"""Check that the CUDA paths are right, and measure how fast they are."""
