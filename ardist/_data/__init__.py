"""Reads the user's data. Only this package and `features` know frames, dates and names.

pandas is imported inside functions, so that `import ardist` does not load it.
"""
