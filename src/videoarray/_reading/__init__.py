"""From frame numbers to arrays: segments, caches, threads and the error policy."""
