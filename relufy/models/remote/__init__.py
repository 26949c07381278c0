"""The code that lets transformers load a checkpoint where relufy is not installed."""
