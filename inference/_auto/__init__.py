"""The table of methods, their entry points, and the choices made from the data."""
