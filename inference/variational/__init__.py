"""Variational inference: the paper's guide, the guide by groups, and screening."""
