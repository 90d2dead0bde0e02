"""This module declares the priors of covariance matrices, which users reach as ``sbmtl.priors``.

Ω_i is the covariance between the features of group i, and Σ is the covariance between tasks.
"""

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
