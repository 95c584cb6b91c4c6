"""`attnc selftest`: checks results on the GPU that is present, with no framework installed."""
