"""Selects a kernel for each operation, and checks it against the reference."""
