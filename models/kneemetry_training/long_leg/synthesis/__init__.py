"""Synthesis of labelled long-leg radiographs from 3D anatomy."""
