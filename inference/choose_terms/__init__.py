"""This package reads the data with a model's terms, some of which preliminary fits choose."""
