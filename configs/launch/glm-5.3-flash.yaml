# Four GPUs of 80 GB or more.
model: nvidia/GLM-5.3-Flash-NVFP4
tensor-parallel-size: 4
max-model-len: 256K
