"""The lowering of tiles to the code of one thread."""
