"""The CPU kernels for bit planes. `kernels/planes.py` defines their arithmetic, and `linear.py` is their entry."""
