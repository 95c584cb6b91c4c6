"""Launch plans, arguments, tensor maps and the CUDA driver. Imports no MLIR."""
