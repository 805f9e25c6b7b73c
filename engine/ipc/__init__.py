"""Messages between Nibble's processes, and the channels that carry them. No torch."""
