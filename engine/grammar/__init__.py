"""Structured output: compiling grammars, and matching tokens against them. No torch."""
