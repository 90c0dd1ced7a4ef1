"""strace's text, which `tracecrf record` writes too."""
