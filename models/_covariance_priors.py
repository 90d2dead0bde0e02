"""This module declares the priors of covariance matrices, which users reach as ``sbmtl.priors``.

Ω_i is the covariance between the features of group i, and Σ is the covariance between tasks.
"""

from typing import Any

from ._constants import TAIL_HYPERPRIOR_STD
from ._hyperparameters import Declaration, learnt


class InverseWishart(Declaration):
    """The covariance within a group of features is Ω_i ~ InverseWishart(D_i + υ − 1, λI).

    Parameters
    ----------
    upsilon, lambda_
        Two positive numbers. The larger υ is, the nearer Ω_i stays to its mean, λI/(υ − 2).
    singletons
        Whether a group of one feature has a learnt Ω_i too. By default it has Ω_i = 1, because
        there Ω_i is only a second scale, and takes over the job of γ_i.
    """

    upsilon: float | None = learnt(4.0, low=1e-2, high=1e2, spread=TAIL_HYPERPRIOR_STD)
    lambda_: float | None = learnt(4.0)
    singletons: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("upsilon", "lambda_")


class GraphicalLasso(Declaration):
    """This gives Σ or each Ω_i a sparse inverse, so that few tasks or features are directly linked.

    Their correlation matrix R has a density ∝ Π_{i<j} (1 + 100·abs(R⁻¹)_ij)^(−penalty). That is the
    adaptive graphical lasso (Wang, 2012), in which each entry has a Laplace distribution, with a
    separate rate that has a gamma prior.

    Parameters
    ----------
    penalty
        A positive number. VI and EP keep a link if its squared z-score is over about four times the
        penalty.
    """

    penalty: float = 2.0

    def __post_init__(self) -> None:
        self._require_positive("penalty")


class Covariance(Declaration):
    """This is the base class of a Σ or an Ω_i that depends on a few values, which can be learnt.

    Declare each value as an annotated attribute, and define :meth:`matrix`. Pass an instance as a
    model's ``task_covariance`` or ``group_covariance``. The fitted values are then in the same
    argument of ``posterior.model``.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from sbmtl import priors
    >>> class Autoregressive(priors.Covariance):
    ...     rho: float | None = priors.learnt(0.5, low=0, high=1)
    ...
    ...     def matrix(self, size):
    ...         positions = jnp.arange(size)
    ...         return self.rho ** abs(positions[:, None] - positions)
    >>> Autoregressive(rho=0.5).matrix(3)[0].tolist()
    [1.0, 0.5, 0.25]
    """

    def matrix(self, size: int) -> Any:
        """Give the covariance matrix, on the standardised scale.

        Parameters
        ----------
        size
            The number of tasks, or of the features in a group.

        Returns
        -------
        jax.Array
            A symmetric, positive semidefinite matrix of that size. JAX can be tracing the learnt
            values, so use only arithmetic or ``jax.numpy`` on them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define matrix(self, size).")
