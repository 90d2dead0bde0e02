"""This package learns the terms that have a Matérn kernel: curves, interactions and dependence."""
