"""This module draws the task set and the weights of one group's task-specific effect.

Given all the other groups, the group's weights w have the likelihood exp(hᵀw − wᵀAw/2) in the
unrotated tasks. Shared noise and the background link the tasks, so the 2^P task sets cannot be
summed out. But the weights of any one set S can be integrated out. Under the prior N(0, vI),

    ln BF = (v·h_Sᵀ(I + vA_SS)⁻¹h_S − ln |I + vA_SS|)/2

So approximations only propose a set, and this exact Bayes factor decides whether it is accepted.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsv  # ``solve_triangular`` spends far longer on its checks.

from ..conditionals.task_specific import TaskMessages, fit_components
from . import tuning
from .random_draws import draw_index
from .task_sets import TaskSetPrior


class SetPosterior(NamedTuple):
    """This is the normal posterior of a group's weights, given its task set S and its variance."""

    takes_part: np.ndarray  # (P,)
    root: np.ndarray  # the Cholesky factor L of the precision, A_SS + I/v
    whitened_score: np.ndarray  # L⁻¹h_S
    log_bayes_factor: float

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draw the weights in the unrotated tasks, (P, the group's features)."""
        perturbed = self.whitened_score + rng.standard_normal(len(self.root))
        drawn = dtrsv(self.root, perturbed, lower=True, trans=True)
        by_task = drawn.reshape(np.count_nonzero(self.takes_part), -1)
        weights = np.zeros((len(self.takes_part), by_task.shape[1]))
        weights[self.takes_part] = by_task
        return weights


class SetProposal(NamedTuple):
    """This is a distribution of task sets: a mixture, over the rates, of independent tasks."""

    log_proportions: np.ndarray  # (rates,)
    probabilities: np.ndarray  # that each task takes part, (rates, P)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draw which tasks take part, (P,). It can happen that none does."""
        rate_index, _ = draw_index(rng, self.log_proportions)
        probabilities = self.probabilities[rate_index]
        return rng.random(len(probabilities)) < probabilities

    def log_probability(self, takes_part: np.ndarray) -> float:
        """Give the log probability of drawing this set."""
        by_task = np.where(takes_part, self.probabilities, 1 - self.probabilities)
        return np.logaddexp.reduce(self.log_proportions + np.log(by_task).sum(1))


class GroupLikelihood(NamedTuple):
    """This is the likelihood of one group's weights, with its m features.

    It is held in the rotated tasks, which are independent. In the unrotated tasks, the score is Fᵀh
    and the information between tasks p and q is A_pq = Σ_k F_kp F_kq C_k.
    """

    score: np.ndarray  # h, (P, m)
    information: np.ndarray  # C, (P, m, m)
    rotation: np.ndarray  # F, P×P

    def posterior(self, takes_part: np.ndarray, v: float) -> SetPosterior:
        """Give the posterior of the weights, if exactly these tasks take part."""
        rotation = self.rotation[:, takes_part]
        score = (rotation.T @ self.score).ravel()
        # The axes of A_SS come out as task, feature, feature, task.
        information = (rotation.T[:, None, None] * self.information.T) @ rotation
        precision = information.swapaxes(2, 3).reshape(len(score), -1) + np.eye(len(score)) / v
        root = np.linalg.cholesky(precision)
        whitened = dtrsv(root, score, lower=True)
        log_bayes_factor = whitened @ whitened / 2 - np.log(np.sqrt(v) * root.diagonal()).sum()
        return SetPosterior(takes_part, root, whitened, log_bayes_factor)

    def proposal(self, v: float, prior: TaskSetPrior) -> SetProposal:
        """Approximate the posterior of the task set, by a mean field for each rate."""
        n_tasks, n_features = self.score.shape
        diagonal = self.information.diagonal(axis1=1, axis2=2)
        sizes = np.array([n_features])
        messages = TaskMessages.from_rotated(self.score, diagonal, self.rotation, sizes)
        every_rate = np.ones((len(prior.rates), 1, 1), bool)
        components = fit_components(
            messages, prior.rates, np.array([v]), every_rate, tuning.PROPOSAL_TOLERANCE
        )

        log_masses = prior.log_proportions + components.log_bayes_factors
        doubt = tuning.PROPOSAL_DOUBT / n_tasks
        return SetProposal(
            log_proportions=log_masses - np.logaddexp.reduce(log_masses),
            probabilities=components.takes_part.T.clip(doubt, 1 - doubt),
        )

    def draw_each_task(
        self, rng: np.random.Generator, weights: np.ndarray, v: float, prior: TaskSetPrior
    ) -> np.ndarray:
        """Draw whether each task in turn takes part, given the weights of the other tasks.

        The task's own weights are integrated out, and are drawn if it joins. Most tasks stay as
        they are. So all are evaluated at once, and the loop jumps to the first that changes.
        """
        n_tasks, n_features = weights.shape
        information_by_task = (self.information.T @ self.rotation**2).T  # A_pp, (P, m, m)
        roots = np.linalg.cholesky(information_by_task + np.eye(n_features) / v)
        inverse_roots = np.linalg.inv(roots)
        log_occam_factors = -np.log(np.sqrt(v) * roots.diagonal(axis1=1, axis2=2)).sum(1)
        # A task takes part if the rest of its log odds exceeds its threshold.
        thresholds = rng.logistic(size=n_tasks) - log_occam_factors

        weights = weights.copy()
        takes_part = weights.any(1)
        start = 0
        while True:
            rotated_score = self.score - np.matvec(self.information, self.rotation @ weights)
            score = self.rotation.T @ rotated_score + np.matvec(information_by_task, weights)
            whitened = np.matvec(inverse_roots, score)
            log_odds = prior.log_odds_of_joining(np.count_nonzero(takes_part) - takes_part)
            log_odds += np.vecdot(whitened, whitened) / 2
            (changes,) = ((log_odds > thresholds) != takes_part)[start:].nonzero()
            if not len(changes):
                return weights

            task = start + changes[0]
            if takes_part[task]:
                weights[task] = 0
            else:
                perturbed = whitened[task] + rng.standard_normal(n_features)
                weights[task] = perturbed @ inverse_roots[task]
            takes_part[task] = not takes_part[task]
            start = task + 1


def switch_type(
    rng: np.random.Generator,
    likelihood: GroupLikelihood,
    takes_part: np.ndarray,
    v: float,
    prior: TaskSetPrior,
    log_prior_ratio: float,
) -> SetPosterior | None:
    """Take a Metropolis–Hastings step into or out of a task-specific effect.

    ``takes_part`` is the group's task set, which is empty if it has no such effect. The result is
    the effect that it has after the step, if any. A set S that is proposed with the probability
    q(S) has the importance weight

        exp(log_prior_ratio) · p(S) BF(S) / q(S)

    against the other effect types. That is the ratio for entering, and its inverse for leaving.
    """

    def log_odds(posterior: SetPosterior) -> float:
        log_set_prior = prior.log_masses[np.count_nonzero(posterior.takes_part)]
        return log_prior_ratio + log_set_prior + posterior.log_bayes_factor

    log_uniform = -rng.standard_exponential()
    if takes_part.any():
        current = likelihood.posterior(takes_part, v)
        log_ratio = -log_odds(current)
        # As q(S) ≤ 1, a clear effect is seen to stay without the cost of the mean field.
        if log_ratio > log_uniform:
            log_ratio += likelihood.proposal(v, prior).log_probability(takes_part)
        return None if log_ratio > log_uniform else current

    proposal = likelihood.proposal(v, prior)
    proposed_set = proposal.draw(rng)
    if not proposed_set.any():
        return None
    proposed = likelihood.posterior(proposed_set, v)
    log_ratio = log_odds(proposed) - proposal.log_probability(proposed_set)
    return proposed if log_ratio > log_uniform else None
