"""The map of a mask: a byte for each cell of queries and keys. It imports no MLIR, as signatures use it too.

It is [batch or 1, heads or 1, rows, columns]. Cells count from a sequence's first query and first key. In a
ragged batch, sequence b's first row is `start // CELL + b`, of batch 0.
"""

MAP = "tile_map"
CELL = 128
EMPTY, PARTIAL, FULL = range(3)
SIZES = tuple(f"map_{axis}" for axis in ("batch", "heads", "rows", "columns"))  # a signature binds them
IS_USED = "uses_map"  # and this. If it is 0, the map is one byte that nothing reads
MARK = "mapped"  # an attribute of a graph's node that has a map
