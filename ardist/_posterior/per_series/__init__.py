"""A chain for each series of a panel, under a model that is written for one."""
