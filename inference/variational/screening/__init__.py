"""The guide "groups" on features that are too many to hold: a whole genome's variants.

Every feature has a background effect. That needs only the N×N matrix K = X diag(a) Xᵀ, which is a
sum over blocks of columns, and its eigenvectors U. Only a *working set* of features has a sparse
effect too, and only those are ever rotated by U. The rest are held at zero, and are screened for
the set by their scores XᵀU(λ∘R), which take one pass and no rotation.
"""
