"""What a fit says about itself: why it stopped, what ran, and which notices are also warnings."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from .checks import warn


class Reason(enum.StrEnum):
    """The reasons for which a run can stop."""

    CONVERGED = "converged"
    AVERAGED = "averaged"  # EP's iterates oscillate, but their mean has converged
    OUT_OF_ITERATIONS = "out of iterations"
    STALLED = "stalled"  # even the shortest step failed
    ABANDONED = "abandoned"  # an earlier run of the same fit is clearly better
    DIVERGED = "diverged"
    CHAINS_DISAGREE = "chains disagree"
    NOT_RECORDED = "not recorded"  # the file of an earlier release says only that it failed


class Run(NamedTuple):
    """One run of an algorithm. A fit can make several, such as one from each start."""

    name: str
    n_iter: int
    reason: Reason

    def __repr__(self) -> str:
        return f"Run({self.name!r}, n_iter={self.n_iter}, reason={self.reason.value!r})"


class Status(NamedTuple):
    """Why a fit stopped, and what ran."""

    reason: Reason  # that of the run which the fit reports
    n_iter: int  # of all the method's own runs together, or a sampler's draws per chain
    runs: tuple[Run, ...] = ()  # in order, with the preliminary fits first
    message: str | None = None  # what happened and what to try, unless the fit simply converged

    @classmethod
    def of_runs(cls, reason: Reason, runs: tuple[Run, ...], message: str | None = None) -> "Status":
        """Make the status of a method that has made these runs."""
        return cls(reason, sum(run.n_iter for run in runs), runs, message)

    @property
    def converged(self) -> bool:
        return self.reason in (Reason.CONVERGED, Reason.AVERAGED)

    def __repr__(self) -> str:
        return f"Status(reason={self.reason.value!r}, n_iter={self.n_iter}, runs={self.runs})"


class WarningNotice(str):
    """A notice that is serious enough to be given as a warning too.

    The steps of a fit only return notices. The pipeline warns of these once the fit has ended.
    """


def give_warnings(notices: Iterable[str]) -> tuple[str, ...]:
    """Warn of the notices that are warnings. Return all of them as plain text, each once."""
    distinct = list(dict.fromkeys(notices))
    for notice in distinct:
        if isinstance(notice, WarningNotice):
            warn(str(notice))
    return tuple(map(str, distinct))
