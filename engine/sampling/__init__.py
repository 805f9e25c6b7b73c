"""From logits to tokens: the sampler, logprobs, and grammars."""
