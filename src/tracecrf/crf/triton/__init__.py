"""The two-tag chain in Triton."""
