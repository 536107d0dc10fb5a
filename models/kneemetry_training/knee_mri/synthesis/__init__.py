"""Synthesis of labelled knee MR images from 3D anatomy."""
