"""The graph neural network: its features, its hardware embedding and its equations."""
