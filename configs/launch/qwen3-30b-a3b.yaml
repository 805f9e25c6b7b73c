# One GPU of 24 GB or more.
model: nvidia/Qwen3-30B-A3B-NVFP4
max-model-len: 32K
