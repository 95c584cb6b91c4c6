"""Tuned schedules: what identifies one, its file, and the store that calls look in."""
