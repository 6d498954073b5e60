"""C++ kernels for decoding on a CPU."""
