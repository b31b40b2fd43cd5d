"""Plain values and settings that every other layer shares."""
