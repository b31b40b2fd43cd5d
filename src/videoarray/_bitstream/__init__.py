"""Parsers for the few header fields that PyAV does not expose. Pure functions of bytes."""
