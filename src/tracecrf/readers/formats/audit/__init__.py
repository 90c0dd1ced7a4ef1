"""Linux audit records."""
