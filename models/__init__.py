"""This package states what the model assumes: its priors, its likelihoods and its hierarchy.

A user declares a ``Model`` (``_model.py``). Once the features and the tasks are known, ``resolve``
turns it into a ``Hierarchy`` (``_hierarchy.py``), which every method of inference reads. The
NumPyro program in ``_program.py`` samples that hierarchy, and is the definition of the model.

Declaring a model does not import JAX, which is slow to load. Running the program does.
"""
