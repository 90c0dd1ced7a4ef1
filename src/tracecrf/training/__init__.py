"""From labelled traces to a detector: the Lightning modules, and thresholds."""
