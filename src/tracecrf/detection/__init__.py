"""The saved detector, and scanning and watching with it."""
