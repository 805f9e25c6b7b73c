# One GPU of 32 GB or more.
model: poolside/Laguna-XS-2.1-NVFP4
max-model-len: 64K
