"""What models read from traces."""
