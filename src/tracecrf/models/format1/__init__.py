"""Scores the `crf` detectors of file format 1. They can no longer be trained."""
