"""This package has variational inference (VI), which approximates the posterior by a *guide* q.

paper        the paper's guide, and the guide "joint"
groups       the guide "groups", which keeps each group's weights with its precision
guides       the choice between "groups" and "joint"
screening    the guide "groups" for features that are too many to hold in memory
conjugate    the updates of the intercepts and the noise, which the guides share
stopping     the loop of sweeps, and the rule that ends it
"""
