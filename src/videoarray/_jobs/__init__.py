"""`map_frames`: run a function over a video and keep its results."""
