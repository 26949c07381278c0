"""The OpenAI-style endpoints, as a client of the engine."""
