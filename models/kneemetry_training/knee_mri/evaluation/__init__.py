"""Evaluation of the knee MRI model on synthetic and real series."""
