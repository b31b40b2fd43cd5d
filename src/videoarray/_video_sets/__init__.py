"""Sets of videos, as `map_videos` and `Clips` take them: listing them, and reading them in one format."""
