"""Synthesis, training and evaluation of the long-leg networks. Run `python -m kneemetry_training.long_leg --help`."""
