# One GPU of 96 GB or more, and up to 95 GiB of host memory for the n-gram table.
model: RadixArk/Qwen3.8-Flash-Next-NVFP4
max-model-len: 128K
