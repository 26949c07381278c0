"""Reading and writing Hugging Face checkpoints, adapters and GGUF files."""
