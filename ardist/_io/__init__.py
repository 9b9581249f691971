"""Saves a distribution to a safetensors file, and loads it again.

A file holds *tensors*, which are the arrays under their attribute names, and a *header*, which is
JSON that describes everything else. A *node* is a piece of the header. A *foreign* object is a
user's function or class, which a file cannot describe, so that `load` must take it from `like=`.
"""
