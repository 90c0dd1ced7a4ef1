"""The two-tag chain in numba."""
