"""This package holds the numerical tools that the methods of inference share.

backend       runs array code on NumPy, or compiled by JAX
design        holds the features, as XᵀX or as X
solver        gives the Gaussian posterior of W, given everything else
grid          turns the prior of a group's variance into masses on a grid
quadrature    integrates over a prior that has no closed forms
newton        maximises a function of a few hyperparameters
linalg        handles rows with missing values, and block-diagonal matrices
"""
