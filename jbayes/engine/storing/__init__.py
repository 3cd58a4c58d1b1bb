"""Draws in memory, and runs on disk."""
