"""What all formats share: a parser's events are resolved, and assembled into traces."""
