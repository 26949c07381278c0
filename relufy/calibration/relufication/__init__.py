"""Swapping in ReLU, and repairing each block afterwards."""
