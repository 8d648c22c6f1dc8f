"""Numba kernels on flat float32 arrays, and the thread pool that runs them. Nothing here depends on SB3."""
