"""Writing a model for PowerInfer (Song et al., arXiv 2312.12456), whose file is GGUF under another magic number."""
