"""Turns the sources given to --data into windows of token ids."""
