"""Sparse attention, in the order of its launches.

entries.py   transforms queries and keys, pools keys, and caches them
scores.py    scores each token's candidates against the indexer's cache
top_k.py     picks the best, and lists their slots in the attention cache
gathered.py  attends to those slots, with split-KV
merge.py     merges the splits, and projects or rotates the result

Every kernel here works a token at a time, so prefill, decode and verify steps share them.
"""
