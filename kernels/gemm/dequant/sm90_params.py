"""The argument of `sm90_persistent_gemm`. cuda/params.cuh explains each field.

Every build asserts that the two declarations agree in each field's offset and size.
"""

from ctypes import Structure, c_float, c_int, c_ubyte, c_uint, c_void_p

from nibble.kernels.runtime.nvrtc import TensorMap


class GemmParams(Structure):
    _fields_ = (
        ("codes", TensorMap),
        ("scales", TensorMap),
        ("zeros", TensorMap),
        ("x", c_void_p),
        ("out", c_void_p),
        ("alpha", c_void_p),
        ("bias", c_void_p),
        ("route_to_row", c_uint),
        ("x_stride", c_uint),
        ("n", c_int),
        ("k_tiles", c_int),
        ("num_strips", c_int),
        ("alpha_period", c_int),
        ("group_shift", c_int),
        ("group_m", c_int),
        ("k_splits", c_int),
        ("_padding", c_ubyte * 60),  # to a tensor map's alignment, which ctypes cannot express
    )


class KernelParams(Structure):
    _fields_ = (
        ("gemms", GemmParams * 2),
        ("sorted_routes", c_void_p),
        ("expert_counts", c_void_p),
        ("topk_ids", c_void_p),
        ("expert_map", c_void_p),
        ("counters", c_void_p),
        ("fused", c_int),
        ("num_tokens", c_int),
        ("num_routes", c_int),
        ("num_experts", c_int),
        ("routes_ready", c_int),
        ("block_m", c_int),
        ("num_stages", c_int),
        ("swiglu_limit", c_float),
        ("_padding", c_ubyte * 56),
    )
