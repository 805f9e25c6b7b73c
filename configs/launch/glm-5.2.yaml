# Eight GPUs of 141 GB, or of 80 GB with a shorter context.
model: nvidia/GLM-5.2-NVFP4
tensor-parallel-size: 8
max-model-len: 128K
