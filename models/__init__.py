"""What is assumed: priors, likelihoods and the hierarchy. Importing them loads no JAX."""
