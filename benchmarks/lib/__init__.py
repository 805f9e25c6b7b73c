"""What several benchmarks share. The tests use some of it too."""
