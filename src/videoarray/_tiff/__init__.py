"""The pages of TIFF files: where they lie, and which time, channel, depth and position each one shows."""
