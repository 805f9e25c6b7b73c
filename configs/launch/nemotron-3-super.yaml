# One GPU of 96 GB or more, such as a DGX Spark or a Thor.
model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4
max-model-len: 256K
