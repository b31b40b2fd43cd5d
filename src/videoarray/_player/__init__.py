"""`show`: a player for notebooks."""
