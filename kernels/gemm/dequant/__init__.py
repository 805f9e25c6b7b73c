"""Matrix products on packed weights, decoded in registers, with 16-bit activations."""
