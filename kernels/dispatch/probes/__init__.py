"""Probes: inputs with which the self-check compares a kernel with its reference."""
