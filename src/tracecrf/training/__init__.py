"""Data sets, splits, fitting and the Hydra entry point."""
