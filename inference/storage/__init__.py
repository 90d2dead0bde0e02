"""Saved models: a frozen reader for each format, and one writer."""
