"""The work behind `nibble explain`, `check`, `tune` and `quantize`."""
