# One GPU of 32 GB or more.
model: nvidia/Gemma-4-26B-A4B-NVFP4
max-model-len: 128K
