"""All that takes gradient steps on the whole model: fine-tuning and DKM."""
