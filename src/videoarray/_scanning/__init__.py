"""From a file to its index."""
