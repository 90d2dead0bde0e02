"""Expectation propagation: each scale is integrated out together with its weights."""
