"""Saving and loading models.

Each format has a reader, which never changes what it accepts, and there is one writer, of the
newest format. ``sharing`` decides what a default file leaves out.
"""
