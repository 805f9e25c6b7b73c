# A small real MoE that runs on a laptop's CPU. Its experts are quantized as they load.
model: ibm-granite/granite-3.1-1b-a400m-instruct
quantization: nvfp4
