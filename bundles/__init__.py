"""The format of ahead-of-time builds, and their C launcher."""
