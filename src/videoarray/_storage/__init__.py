"""Bytes in and out: sources, the saved index and the frame cache."""
