"""Expectation propagation (EP), which integrates each group's variance out with its weights.

EP replaces each non-Gaussian factor of the posterior by a Gaussian factor, its *site*. The *cavity*
is the approximate posterior without one site, and the *tilted distribution* is the cavity times the
exact factor. Each site is moved until the approximation has the tilted mean and variance.

To read the code from the top down, follow these modules:

    result       is what the pipeline calls. It runs EP, and makes a ``Fit`` of the outcome.
    fit          makes a first run, and a second if the first has found a poor fixed point.
    loop         iterates one run until it converges.
    iteration    takes one iteration, by calling the steps that most other modules hold.

Throughout, k indexes a rotated task or its pool (see ``state.Settings``), p an original task, n a
row, j a feature, i a group and g a point of the grid of variances. ⟨·⟩ is an expectation. Features
and groups are in solver order. The manual's page on EP gives the whole algorithm.
"""
