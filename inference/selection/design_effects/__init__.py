"""This package measures how much unequal or dependent rows overstate each feature's evidence.

A fit takes a feature's score, Σ_n x_n g_n, to have the variance that independent rows with the
declared noise would give it. Here g holds the observations' scores, and x is the feature less its
regression on the features that have an effect. The *design effect* δ is the score's sandwich
variance over that. Selection divides the feature's evidence by δ, which is the adjusted likelihood
of Royall and Tsou (2003) and Müller (2013).

    estimate       is the way in. It combines the causes, and repeats until δ has settled.
    sample         takes the rows and the columns from which δ is estimated.
    causes         has the estimates for unequal noise, levels' own slopes, and rows in order.
    neighbours     has the estimate for rows that are near each other in X.
    curves         finds curved effects, which would otherwise pass for a design effect.
    local_effects  finds effects that fail between close rows, and so may hide a dependence.
    notices        says what was found.

An estimate counts only as far as a test shows its cause, so that independent rows have δ = 1.
"""
