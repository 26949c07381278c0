"""The inference engine. It imports no training or data code."""
