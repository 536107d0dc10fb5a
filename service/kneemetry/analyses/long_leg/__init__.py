"""Leg alignment analysis of hip-to-ankle radiographs."""
