"""Arrays, parameters and pytrees: what every other layer builds on."""
