"""Activation sparsity, perplexity, KL, and the bytes that a token reads."""
