# Four GPUs of 80 GB.
model: nvidia/MiniMax-M2.5-NVFP4
tensor-parallel-size: 4
