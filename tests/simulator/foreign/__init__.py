"""Kernels from other people's compilers, which calibrate the simulator. Their PTX is made at test time."""
