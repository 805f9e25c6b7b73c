# One GPU of 32 GB or more.
model: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4
max-model-len: 256K
