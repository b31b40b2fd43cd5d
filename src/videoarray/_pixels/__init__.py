"""From a decoded picture to an array."""
