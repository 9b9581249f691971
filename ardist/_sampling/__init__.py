"""Ancestral sampling, beam search and imputation, each written for one event."""
