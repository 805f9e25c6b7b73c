"""Benchmarks of single kernels and of one MoE block."""
