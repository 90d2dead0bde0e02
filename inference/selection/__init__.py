"""This package works out which features have an effect, after any method has fitted the model.

``select`` is the way in. Most fits get their inclusion probabilities and credible sets from a
*second model*, a sum of single effects over a background. ``second_model`` sets that model up,
``one_effect`` and ``single_effects`` fit it, and ``marginals`` and ``nested_sets`` summarise it.
``design_effects`` discounts the evidence where rows are unequal or dependent.
``tails`` discounts the evidence of rare features, by the tests of ``permutation_tests``.
"""
