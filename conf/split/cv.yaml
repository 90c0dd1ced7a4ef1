# Cross-validation that keeps groups whole.
name: cv
