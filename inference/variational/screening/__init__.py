"""This package fits the guide "groups" to features that are too many to hold, such as a genome's.

    passes          the passes over all features, a block of columns at a time
    reading         from the user's tables to what the first pass learns of the features
    rounds          the rounds of ascent and of screening
    all_features    the extension of the working set's fit to all features
    result          the whole fit, for the pipeline

Every feature has a background effect, with the relative variance a_j. That needs only the *kernel*
K = X diag(a) Xᵀ = U diag(s) Uᵀ, which is N×N and is a sum over blocks of columns.

Only a *working set* of features has a sparse effect too, and only those are ever rotated by U. The
sparse effects of the *excluded features* are held at zero. Those features are *screened* for the
working set by their scores XᵀU(λ∘R), which take one pass and no rotation. The residuals R and their
precisions λ are defined in ``conditionals/background.py``.

In these formulas, X has the *internal columns*. Each is centred and standardised, has its rows
multiplied by the roots of their sample weights, and has the covariates regressed out.
"""
