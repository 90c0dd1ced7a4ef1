"""A file or a folder for each format, and how they are told apart."""
