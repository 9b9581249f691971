"""The sites, handlers, kernel and reparameteriser that ardist adds to NumPyro models."""
