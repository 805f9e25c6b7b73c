"""The layers that model families share, each of which holds one rank's shard of its weights."""
