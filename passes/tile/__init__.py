"""Passes over loops of value-semantic tiles."""
