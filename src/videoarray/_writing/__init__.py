"""`imwrite`: frames to a file."""
