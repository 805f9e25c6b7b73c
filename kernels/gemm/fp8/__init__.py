"""W8A8 GEMMs on FP8 tensor cores, which read the weights as `dequant` packs them."""
