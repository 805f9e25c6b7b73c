"""One parser for each exporter's quantization config. quant_methods.py chooses among them."""
