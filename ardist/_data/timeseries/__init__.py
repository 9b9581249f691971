"""A `TimeSeries`: reading one, and cutting or extending it."""
