"""Benchmarks and soak tests of `nibble serve`, over HTTP."""
