"""Paged attention, with QK-norm, rotary embedding and the cache write."""
