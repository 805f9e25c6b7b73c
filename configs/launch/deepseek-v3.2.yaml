# Eight GPUs of 80 GB or more.
model: nvidia/DeepSeek-V3.2-NVFP4
tensor-parallel-size: 8
max-model-len: 128K
