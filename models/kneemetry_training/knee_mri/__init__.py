"""The knee MRI model: synthesis from 3D anatomy, the U-Net, training and evaluation.

Coordinates are in millimetres in the frame of a left knee: x lateral, y posterior, z superior. The origin is on the
joint line, midway between the condyles. Points are arrays of shape 3 x N. A field is a signed distance that is negative
inside its structure.
"""
