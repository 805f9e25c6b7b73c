"""W4A4 GEMMs: FP4 weights times FP4 activations, on block-scaled tensor cores."""
