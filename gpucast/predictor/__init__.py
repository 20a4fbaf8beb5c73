"""All that a checkpoint holds, and the times and intervals that it gives."""
