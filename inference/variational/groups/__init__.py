"""The guide that keeps each W_i with its γ_i, and integrates the background out.

The paper's guide splits q(W) from q(γ). That overcharges every sparse solution, so with more
features than rows it ends dense, or at W = 0. This one splits across the groups instead:

    q = q(V) q(μ) q(B | the rest) Π_i q(Ω_i) q(γ_i, W_i, Z_i)

With Z_i integrated out, W_i has the prior MN(0, S, ⟨Ω_i⁻¹⟩⁻¹/γ_i). Tasks are rotated so that Ψ = I
and S = diag(e), and rows as ``conditionals/background.py`` says. A group's variance v = 1/γ is zero
or a
point of a grid.
"""
