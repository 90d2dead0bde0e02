"""Coordinate ascent, expectation propagation, NUTS, and the posterior they all return."""
