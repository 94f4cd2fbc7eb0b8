"""Affine maps of the plane, and the convex outlines that they move. Pixel (x, y) covers [x, x + 1) x [y, y + 1)."""
