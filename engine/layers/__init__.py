"""The layers that model families share, each holding the shard of one rank."""
