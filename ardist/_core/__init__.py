"""One event, and batches of them. It knows the two interfaces, and no concrete part."""
