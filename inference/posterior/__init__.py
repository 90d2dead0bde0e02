"""This package holds a finished fit, and everything that is computed from one.

A ``Fit`` is plain data that never change. Predictions, credible sets, tables and ArviZ's draws are
all functions of it.

These terms are used throughout.

- There are P tasks, D features and Q groups. The *fitted* tasks are the tasks that have weights.
  Any remaining task has only an intercept.
- Weights are in one of three coordinate systems: the *user's units*; the *standardised* scale; or
  the *internal* coordinates that the methods work in, with the intercept last. ``Preprocessing``
  maps between them.
- The *scales* are all that lies above W in the hierarchy: γ, Ω, V and Z.
- A *site* is a named random variable of the NumPyro program.
- The *lfsr*, or local false sign rate, is the probability that a weight lacks its likelier sign.
  The *pip*, or posterior inclusion probability, is the probability that a group has an effect.

``storage`` saves many of this package's classes under the names of their fields, so a field cannot
be renamed without a change there.
"""
