"""A rank's start-up: download, load, compile, self-check, size the cache and warm up."""
