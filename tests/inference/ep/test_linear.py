"""The linear stage and its cavities agree with dense algebra."""

import numpy as np
from numpy.testing import assert_allclose


def test_a_cavity_is_the_dense_posterior_without_that_site(step):
    iteration, state, iterate = step
    design = iteration.data.design
    sites = state.sites
    tasks = iterate.linear.tasks
    c, h = iterate.tilted.cavity
    gram = design.cross(design.response(np.eye(design.matrix.shape[1])))
    cross_products = tasks.forward @ design.cross(state.working.response.of_features)
    locations = tasks.forward @ sites.location

    for task, j in np.ndindex(h.shape):
        pool = iteration.settings.pool_of_task[task]
        precisions = 1 / (tasks.variances[task] * sites.factor * sites.scale)
        precisions[j] = 0
        covariance = np.linalg.inv(gram + np.diag(precisions))
        mean = covariance @ (cross_products[task] + precisions * locations[task])
        assert_allclose(c[pool, j], 1 / covariance[j, j], rtol=1e-6)
        assert_allclose(h[task, j], mean[j] / covariance[j, j], rtol=1e-6)
