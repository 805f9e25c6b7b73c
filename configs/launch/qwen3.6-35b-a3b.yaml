# One GPU of 32 GB or more.
model: nvidia/Qwen3.6-35B-A3B-NVFP4
max-model-len: 128K
