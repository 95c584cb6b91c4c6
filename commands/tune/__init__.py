"""The search for faster schedules, and the store of its winners."""
