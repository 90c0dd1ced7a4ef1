"""The chain in Triton."""
