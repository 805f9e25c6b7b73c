"""Chat templates, tokenizing, detokenizing and stop strings."""
