"""Checks of a finished fit, which give its notices."""
