"""Triton kernels for recurrent layers: Mamba-2, the gated delta rule, and their convolution."""
