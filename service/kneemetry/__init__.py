"""Patellofemoral and leg-alignment measurements from knee MRI and long-leg radiographs."""

__version__ = "0.9.0"
