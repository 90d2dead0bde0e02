"""The working response: Gaussian observations that stand in for any likelihood near a fit.

Let the log-likelihood have the score g at the fitted values f, and let every row have the same
information Λ between the tasks. Observations z = f + Λ⁻¹g with the noise covariance Λ⁻¹ have that
score and that information too. So regressing z on the features takes a Newton step, as in
iteratively reweighted least squares.

Each method finds its own score and information, and damps them in its own way. The tasks are the
first axis of every array here, and a ``Response`` is treated array by array.
"""

from typing import NamedTuple

from ...models._arrays import Array
from ..numerics.backend import map_arrays


class WorkingResponse[Values](NamedTuple):
    """The observations z, and the covariance of their noise between the tasks."""

    response: Values
    noise: Array


def newton_step[Values](fitted: Values, score: Values, inverse_information: Array) -> Values:
    """Give z = f + Λ⁻¹g."""
    return map_arrays(lambda f, g: f + inverse_information @ g, fitted, score)


def implied_score[Values](response: Values, fitted: Values, information: Array) -> Values:
    """Give g = Λ(z − f), the score that an earlier working response has at new fitted values."""
    return map_arrays(lambda z, f: information @ (z - f), response, fitted)
