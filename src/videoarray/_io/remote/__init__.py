"""Byte ranges from HTTP servers, object stores and archives."""
