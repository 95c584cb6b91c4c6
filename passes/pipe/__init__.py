"""Passes over warp roles joined by channels."""
