"""Models as graphs of the kernels that CUDA would launch."""
