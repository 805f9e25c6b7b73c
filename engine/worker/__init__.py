"""A rank's process: its entry point and the engine loop."""
