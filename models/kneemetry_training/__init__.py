"""Synthesis, networks, training and export for the shipped models. Needs the `train` extra."""
