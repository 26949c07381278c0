"""Differentiable k-means over a model's weights: eDKM (Cho et al., arXiv 2309.00964)."""
