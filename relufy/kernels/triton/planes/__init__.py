"""The Triton kernels for bit planes. `kernels/planes.py` defines their arithmetic."""
