"""Kernels for an unquantized LM head at small batch sizes. `screen.py` gives the method."""
