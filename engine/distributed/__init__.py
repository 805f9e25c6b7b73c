"""Process groups, collectives and shard plans."""
