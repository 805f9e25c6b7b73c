"""The `nibble` command and its flags."""
