"""Draws as plain data: diagnostics, summaries, files and plots."""
