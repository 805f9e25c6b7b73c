"""Decides what each step computes, and manages the caches. It runs on rank 0, without torch."""
