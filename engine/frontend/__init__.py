"""The caller's process: `LLM`, the engine's client, and input and output processing. No torch."""
