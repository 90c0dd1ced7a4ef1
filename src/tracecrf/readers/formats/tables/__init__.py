"""Tables, in whatever container: what their columns mean, and how their rows become events."""
