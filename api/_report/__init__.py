"""The HTML report of a fit, and the held-out scores that it shares with ``sbmtl score``."""
