"""Tracing, targets, schedules, the pass pipeline, ptxas and the kernel cache."""
