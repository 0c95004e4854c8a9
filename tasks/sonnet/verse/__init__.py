"""Pronunciation, metrics of sonnet form, and the constrained beam search that writes sonnets."""
