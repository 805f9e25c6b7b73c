# Four GPUs of 80 GB or more.
model: nvidia/MiniMax-M3-NVFP4
tensor-parallel-size: 4
max-model-len: 128K
