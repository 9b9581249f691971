"""The posterior of a fitted model: its sources, and running the model again at its draws."""
