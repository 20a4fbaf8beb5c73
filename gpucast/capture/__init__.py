"""From a PyTorch module to its graph: the tracer, the rules of operators, and preparing the module."""
