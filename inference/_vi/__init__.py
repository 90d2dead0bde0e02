"""Structured mean field: the factors, their coordinate updates, the bound and the guide."""
