"""RMS norm and sigmoid gates."""
