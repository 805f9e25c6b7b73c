"""The kernels around the experts' GEMMs: the router, and permuting tokens by expert.

The GEMMs themselves are in kernels/gemm/: see `Experts` in its dequant/layers.py.
"""
