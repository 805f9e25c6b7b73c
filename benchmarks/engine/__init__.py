"""Benchmarks of the whole engine, without HTTP."""
