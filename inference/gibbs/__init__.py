"""This package is the Gibbs sampler, which can switch a group's weights off exactly.

``run`` runs the chains, and ``sweep`` lists the steps of one sweep. The manual's page on the
sampler gives the mathematics. These terms are used throughout:

- A group's *effect type* says whether it is off, is shared by all tasks, or is task-specific. A
  group that is not off is *active*, and has an *effect*.
- The *task set* of a task-specific effect holds the tasks that take part. The others have zeros.
- The *sparse part* of W is the weights of the active groups. The *background* B is the dense part.
- An effect's prior variance v lies on a grid, and its *grid index* says where.
- The *rotated tasks* are the rows of FW, where FΨFᵀ = I and FΣFᵀ = diag(e).
- The r *rotated rows* are the rows of X̃ = UᵀX, where X diag(a) Xᵀ = U diag(s) Uᵀ. They are the
  principal components of the features, which have the relative variances a in the background.

The index k is a rotated task, p an unrotated task, n a rotated row, j a feature and i a group.
Features and groups are in solver order, in which the groups of one feature come first.
"""
