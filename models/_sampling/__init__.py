"""This package holds the sample statements that ``_program.py`` puts together, in its symbols.

``noise.py`` samples Ψ. ``weight_prior.py`` samples γ, Ω and V, and ``task_specific.py`` the effects
on some of the tasks. ``rows.py`` gives the distribution of the targets, and ``statements.py`` has
the statements that all of them use.
"""
