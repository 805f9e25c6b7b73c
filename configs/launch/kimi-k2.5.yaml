# Eight GPUs of 141 GB or more. The tokenizer is code in the model's repository, so add
# --trust-remote-code: a preset does not give that trust on your behalf.
model: nvidia/Kimi-K2.5-NVFP4
tensor-parallel-size: 8
