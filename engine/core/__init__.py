"""The engine's loop, and what it drives: the scheduler, the cache's pages and the device."""
