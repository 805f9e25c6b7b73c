"""Collectives between the GPUs of one host."""
