"""The commands. Each parses its options, calls a recipe and prints the result. None imports torch until it runs."""
