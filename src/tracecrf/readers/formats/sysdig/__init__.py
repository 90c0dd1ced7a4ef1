"""sysdig's events."""
