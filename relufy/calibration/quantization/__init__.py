"""Weight quantization: round-to-nearest int8 and GPTQ int4."""
