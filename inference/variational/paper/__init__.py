"""This package has the paper's variational inference: the updates of q, and the ELBO they raise.

    state           the factors of q, and the hyperparameters
    expectations    the expectations under q that the updates and the ELBO read
    updates         one function for each coordinate update, and the sweep through all of them
    elbo            the ELBO
    ascent          the initial values, and the loop of sweeps
    acceleration    extrapolation between sweeps
    fit             the whole fit, from a problem to a posterior

The paper's guide has q(W) q(Z). The joint guide has q(W, Z), and is otherwise the same.

There are N rows, P tasks, K latent dimensions, and D features in Q groups of the sizes D_i. Groups
and columns are in solver order, where groups of one size stand together as a batch. Beside the
symbols of the model, the docstrings use these:

    ⟨·⟩              an expectation under q
    G                XᵀX, D×D
    Ψ                the covariance of the noise, P×P
    C                I; or the noise correlations, where Σ follows them; or a fixed Σ
    M_W, M_Z, M_V    the means of W (P×D), Z (K×D) and V (P×K) under q
    S_Z, S_V         the covariances of a column of Z and of a row of V, up to scale, K×K
    H                the regression of Z on W, K×P
    A                blockdiag(⟨γ_i⟩⟨Ω_i⁻¹⟩), the prior precision between features, D×D
    B_i              ⟨(W_i − VZ_i)ᵀC⁻¹(W_i − VZ_i)⟩/τ + ⟨Z_iᵀZ_i⟩, the scatter of group i, D_i×D_i
    MN(M, R, S)      the matrix normal with the covariance R between rows and S between columns
    GIG(ω, χ, φ)     the generalised inverse Gaussian, ∝ γ^(ω−1) exp(−(χ/γ + φγ)/2)
"""
