"""Attention programs, masks, score functions, and their schedules."""
