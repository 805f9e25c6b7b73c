"""Kernels that sample tokens from logits."""
