"""Simulation studies and calibration, in one process or on a cluster."""
