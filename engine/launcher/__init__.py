"""Starts and supervises the ranks of each host, from the caller's process. No torch."""
