"""End-to-end training of the whole model: fine-tuning and DKM."""
