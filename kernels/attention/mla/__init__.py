"""Multi-head latent attention (MLA) over a paged cache of latents.

A head's key and value are linear maps of a token's latent, so attention has two equal forms:

- Absorbed: the key's map is applied to the query, and the value's to the output. All heads attend
  to the latents themselves, which is the least memory traffic. Decoding uses this form.
- Expanded: keys and values are computed first, for ordinary multi-head attention. For DeepSeek's
  sizes each query then needs 3.4 times fewer operations. Prefill uses this form.
"""
