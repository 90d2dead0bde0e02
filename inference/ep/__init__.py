"""Expectation propagation: each group's scale is integrated out together with its weights.

Throughout, k indexes a rotated task or its class, j a feature, i a group and g a point of the grid.
Features and groups are in solver order. The manual's page on EP defines the terms.
"""
