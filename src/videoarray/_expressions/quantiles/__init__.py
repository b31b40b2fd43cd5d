"""Exact medians and quantiles over time, in memory that does not grow with the number of frames."""
