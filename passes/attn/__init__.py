"""Passes over whole-sequence mathematics."""
