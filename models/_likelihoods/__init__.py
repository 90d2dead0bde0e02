"""How a target arises from its *linear predictor*, f = wᵀx + μ. Each kind is one class.

Methods work cell by cell on arrays that broadcast together, of NumPy or of JAX, with tasks on the
last axis. Whatever they return for a missing target, which is NaN, is discarded.
"""
