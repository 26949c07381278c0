"""The search behind `relufy optimize`."""
