"""The array backends, the Kronecker solver and the loop."""
