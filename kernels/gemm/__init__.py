"""GEMMs on quantized weights, for linear layers and for experts."""
