"""The kernels around the experts' GEMMs: the router, and permuting tokens by expert."""
