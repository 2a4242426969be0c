"""Triton kernels. Their tiles are fixed, never tuned by timing, so their sums keep one order."""
