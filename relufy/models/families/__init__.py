"""The supported architectures: where each keeps its modules, and the spec of each layer."""
