"""Compiling, launching and timing kernels."""
