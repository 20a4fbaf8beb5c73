"""What each operator is: its kind, its cost and the shape of its result."""
