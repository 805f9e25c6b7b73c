"""Plain torch twins of the Triton kernels. They are also the CPU path."""
