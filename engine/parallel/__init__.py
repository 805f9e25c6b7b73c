"""Ranks: who holds what, how they start, and how they talk."""
