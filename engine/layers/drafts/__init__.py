"""The draft models of speculative decoding, built from the same blocks as their targets."""
