"""Weight-only quantized GEMMs: packed weights, unpacked in registers, times 16-bit activations."""
