"""Scores what earlier formats stored. Nothing here learns, and none of it may change."""
