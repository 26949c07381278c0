"""The Triton kernels for bit planes.

They read the same planes as the reference in `kernels/planes.py`, but keep 16 bits of each input, where it keeps 8. Its
scales depend on all of a token's inputs, which would cost every matmul another launch.
"""
