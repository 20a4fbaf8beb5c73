"""From a name to a module with example inputs: zoos, Hugging Face configs and factories."""
