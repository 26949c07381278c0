"""Optional features: predictors, lazy prefill, and GPU and CPU placement."""
