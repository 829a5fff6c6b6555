"""What every family of kernels shares: custom ops, derivatives, threads, vectors and caches."""
