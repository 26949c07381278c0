"""Constrained decoding. A grammar rules out invalid output and leaves valid output unchanged."""
