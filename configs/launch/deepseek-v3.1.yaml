# Eight GPUs of 80 GB or more.
model: nvidia/DeepSeek-V3.1-NVFP4
tensor-parallel-size: 8
