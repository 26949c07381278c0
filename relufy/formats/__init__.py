"""An export on disk: its manifest, its packed matrices, and reading and writing it."""
