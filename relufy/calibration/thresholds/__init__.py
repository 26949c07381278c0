"""Training-free activation sparsity from magnitude thresholds."""
