"""The CPU backend: Numba kernels that read only the weights that a token needs."""
