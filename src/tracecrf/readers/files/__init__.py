"""Finds files, and unpacks archives and compressed files."""
