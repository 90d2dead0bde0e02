"""This package turns the user's tables into the standardised problem that every method works on.

The steps are to encode the columns (``opening``), to summarise the rows (``source``), and to
standardise both the data and the model (``problem``).
"""
