# Four GPUs of 80 GB or more.
model: deepseek-ai/DeepSeek-V4-Flash
tensor-parallel-size: 4
max-model-len: 256K
