# One GPU of 80 GB, which the weights nearly fill.
model: openai/gpt-oss-120b
gpu-memory-utilization: 0.95
