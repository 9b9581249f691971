"""Reads users' data. It is the only code that knows frames, dates and names.

pandas is imported inside functions, so that `import ardist` does not load it.
"""
