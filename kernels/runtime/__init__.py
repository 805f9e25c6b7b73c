"""Compiling, launching and timing kernels."""

import os

# From 3.8 on, Triton pipelines gfx950's loads as asynchronous copies. It then fails to compile
# small loads, such as those of block FP8's scales. This keeps the pipelining of Triton 3.7.
os.environ.setdefault("TRITON_HIP_USE_ASYNC_COPY", "0")
