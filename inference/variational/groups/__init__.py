"""This package has the guide "groups", which keeps each group's weights W_i with its precision γ_i.

    state              what is fixed during a fit, the hyperparameters, and q after a sweep
    weights            the update of each q(γ_i, W_i)
    task_specific      the components of those factors for effects on some of the tasks
    moments            the expectations under those factors
    sweep              one sweep of those updates over all groups
    elbo               the ELBO after a sweep, and the objective that an ascent climbs
    targets            the working response of targets that are not all observed Gaussians
    fitted_values      the moments of the rows' fitted values, for the next two modules
    missing_targets    the pass over rows of correlated Gaussian targets with some missing
    observations       the pass over rows of any other targets, with their latent factors
    covariances        the updates of q(V) and q(Ω_i)
    noise              the updates of Ψ and of the working response
    priors             the updates of the groups' prior
    hyperparameters    the step of everything but the weights, between two sweeps
    ascent             the loop of steps and sweeps
    initial            the state from which that loop starts
    marginals          the summaries of q that a fit reports
    result             the whole fit, from a problem to a posterior

The paper's guide splits q(W) from q(γ). That understates the ELBO of every sparse solution, so with
more features than rows it ends dense, or at W = 0. This guide splits across the groups instead:

    q = q(V) q(μ) q(B | all else) Π_i q(Ω_i) q(γ_i, W_i, Z_i)

Here W is the *sparse part* of the weights, and B is the dense background, which is integrated out.
With Z_i integrated out too, W_i has the prior MN(0, S, ⟨Ω_i⁻¹⟩⁻¹/γ_i). The tasks are rotated so
that Ψ = I and S = diag(e), and the rows are rotated as ``conditionals/background.py`` describes. A
group's variance v = 1/γ is either zero or a point of a grid.

There are N rows, which the rotation turns into r directions, P tasks, K latent dimensions and D
features. Groups are in solver order, where the G groups of one size stand together as a batch. The
docstrings use these symbols:

    ⟨·⟩        an expectation under q
    i, k, n    the index of a group, of a rotated task, and of a rotated row
    X̃_i        the rotated features of group i, r×size
    R          the rotated residuals that the mean of the sparse part leaves, P×r
    λ          the precision of each residual, given that the background is part of it, P×r
    v₀         the variance of the background
    Ψ          the covariance of the noise, P×P
    S          τ(C + UUᵀ), the prior covariance between the tasks, for the loadings U, P×K
    z          a group's *coordinates*: its weights, in a basis in which their prior is N(0, vI)
    h, c       the *likelihood message* exp(hz − cz²/2), which is all that the data and the other
               groups say of a coordinate
    s          v/(1 + vc), so that a coordinate is N(hs, s) given v
"""
