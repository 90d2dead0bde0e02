"""Structured mean field: the coordinate updates of q, and the ELBO that they raise.

Groups and columns are in solver order. Beside the symbols of the model:

    G = XᵀX, and ⟨Y⟩ᵀX                     the data
    C                                      I, or the noise correlations where Σ follows them
    M_W, M_Z, M_V                          the means of W, Z and V under q
    A = blockdiag(⟨γ_i⟩⟨Ω_i⁻¹⟩)            the prior precision between features
    B_i = ⟨(W_i − VZ_i)ᵀC⁻¹(W_i − VZ_i)⟩/τ + ⟨Z_iᵀZ_i⟩    the scatter of group i
    MN(M, R, S)                            matrix normal, R between rows and S between columns
"""
