"""Plain records of a fit, and prediction, selection, tables and ArviZ as functions of them."""
