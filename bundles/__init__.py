"""Ahead-of-time builds: the bundle format, its loader and its C launcher."""
