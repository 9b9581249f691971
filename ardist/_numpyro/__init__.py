"""Sites, handlers and reparameterisers for NumPyro models."""
