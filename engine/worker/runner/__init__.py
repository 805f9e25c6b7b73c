"""Runs steps on a rank's device: input buffers, the model, CUDA graphs and the sampler."""
