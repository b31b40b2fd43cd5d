"""The engine of `map_frames` and `map_videos`, which run a function over videos and keep its results."""
