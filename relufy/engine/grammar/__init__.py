"""Constrained decoding. A grammar rules out invalid output, and leaves a valid reply as the model writes it."""
