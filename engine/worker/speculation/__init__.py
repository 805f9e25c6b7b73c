"""Speculative decoding on the device: proposers, and the runner that verifies their drafts."""
