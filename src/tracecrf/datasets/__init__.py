"""Named data sets, downloads, the parse cache, labels and splits."""
