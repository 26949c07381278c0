"""What depends on an instruction set."""
