"""The network: features, layers, training and checkpoints."""
