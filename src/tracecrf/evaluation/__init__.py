"""Metrics, plots and sweep reports."""
