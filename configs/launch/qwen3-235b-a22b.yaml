# Four GPUs of 80 GB. With larger ones, add -tp 2.
model: nvidia/Qwen3-235B-A22B-NVFP4
tensor-parallel-size: 4
max-model-len: 32K
