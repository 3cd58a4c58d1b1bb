"""Compiled programs, and the chains that they move on each device."""
