"""Zeros, perplexity, and what a token costs."""
