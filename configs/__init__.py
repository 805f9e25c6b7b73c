"""Data with small typed loaders: GPU profiles, tuned tiles and launch presets."""
