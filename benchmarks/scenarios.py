"""This module simulates data with a known truth, for any combination of the package's options.

A *scenario* is one value of each option. A *cause* is a feature that has an effect. A target comes
from its *latent value*, which is its linear predictor plus standard normal noise.
"""

from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from row_designs import autoregressive
from scipy import sparse
from scipy.special import expit

from sbmtl import RandomEffect, likelihoods, priors

N_TASKS = 4
N_TEST_ROWS = 400
# The numbers of training rows and of features.
SHAPES = {"tall": (400, 20), "wide": (200, 240), "screened": (300, 400)}

# The standardised effects of the causes, by position. They act on all tasks, on two, and on one.
EFFECTS = {2: [0.6, -0.6, 0.6, 0.6], 9: [0.0, 0.8, -0.8, 0.0], 16: [0.0, 0.0, 0.0, 1.0]}
# The effects of the columns that some scenarios add.
COLOUR_EFFECTS = [0.5, 0.5, 0.0, 0.0]
DOSE_EFFECTS = [0.8, 0.8, 0.0, 0.0]
PRODUCT_EFFECTS = [0.8, 0.0, -0.8, 0.8]
AGE_EFFECTS = [0.5, -0.5, 0.5, 0.0]

# These kinds of features are zero, except in this proportion of the rows.
NONZERO_PROPORTIONS = {"binary": 0.4, "rare": 0.06, "sparse": 0.25}

COUNT_LIKELIHOODS = ("poisson", "negative_binomial", "zero_inflated", "binomial")
# The scenario "mixture" gives the four tasks these likelihoods.
MIXED_LIKELIHOODS = ("gaussian", "probit", "ordinal", "lognormal")
# These values of the latent variable separate the values that can be observed.
LABEL_THRESHOLD = 0.3
ORDINAL_THRESHOLDS = [-1.0, 0.0, 1.2]
DETECTION_LIMIT = -0.5
STUDENT_T_DEGREES_OF_FREEDOM = 4
# A negative binomial's rate is multiplied by a gamma variable with this shape, and with mean 1.
NEGATIVE_BINOMIAL_SIZE = 4
EXCESS_ZERO_PROBABILITY = 0.3
# A binomial target has this many trials, times any exposure.
N_TRIALS = 10

N_SUBJECTS = 20
SUBJECTS_PER_SITE = 4
SUBJECT_EFFECT_STD = 0.6
SITE_EFFECT_STD = 0.5
SUBJECT_SLOPE_STD = 0.4
# The subjects of one site are relatives with this correlation, in the scenario "kinship".
KINSHIP = 0.5
ROWS_WITH_SUBJECTS = ("subjects", "nested", "slopes", "kinship")
# In the scenario "series", the noise and every feature but the causes have this autocorrelation.
AUTOCORRELATION = 0.6

# In the scenario "dependence", each task has a wave in time of this size, with a period near 1.
WAVE_AMPLITUDE = 0.9

SHARED_NOISE_CORRELATION = 0.5
MISSING_TARGET_PROPORTION = 0.3
MISSING_FEATURE_PROPORTION = 0.03


class Scenario(NamedTuple):
    """One value of each option. ``combinations.OPTIONS`` lists the possible values."""

    likelihood: str = "gaussian"
    shape: str = "tall"
    features: str = "independent"
    targets: str = "complete"
    noise: str = "independent"
    rows: str = "plain"
    extra: str = "none"
    method: str = "auto"

    @property
    def name(self) -> str:
        return "-".join(self)

    @property
    def task_likelihoods(self) -> tuple[str, ...]:
        if self.likelihood == "mixture":
            return MIXED_LIKELIHOODS
        return (self.likelihood,) * N_TASKS


class Simulation(NamedTuple):
    """The training and test rows of a scenario, the options that declare it, and its truth."""

    X: pd.DataFrame | sparse.csr_array
    Y: pd.DataFrame
    X_test: pd.DataFrame | sparse.csr_array
    Y_test: pd.DataFrame
    sample_weight: np.ndarray | None
    options: dict[str, Any]  # of the estimator
    features: np.ndarray  # the training rows' numeric features, with no missing values
    acceptable_selections: set[str]  # features besides the causes that a fit may rightly select
    explained_variance: np.ndarray  # the features' proportion of each task's latent variance


class _Design:
    """The columns of X, and their effects on the tasks. Each method adds one option's columns."""

    def __init__(self, features: np.ndarray):
        self.n_rows, self.n_features = features.shape
        self.X = pd.DataFrame(features).add_prefix("x")
        self.standardized = (features - features.mean(0)) / features.std(0)
        # The signal is the part of the linear predictor that counts as explained by the features.
        self.signal = self.standardized[:, list(EFFECTS)] @ np.array(list(EFFECTS.values()))
        # The nuisance is the part that comes from covariates and random effects.
        self.nuisance = np.zeros_like(self.signal)
        self.exposure: float | np.ndarray = 1.0
        self.options: dict[str, Any] = {}
        self.acceptable_selections: set[str] = set()

    def add_category(self, rng: np.random.Generator) -> None:
        colours = np.array(["blue", "green", "red"])
        level = rng.integers(len(colours), size=self.n_rows)
        self.X["colour"] = colours[level]
        self.signal += np.outer(level - 1, COLOUR_EFFECTS)
        self.acceptable_selections |= {f"colour={colour}" for colour in colours}

    def add_curve(self, rng: np.random.Generator) -> None:
        dose = rng.uniform(-2, 2, self.n_rows)
        self.X["dose"] = dose
        self.signal += np.outer(np.cos(1.5 * dose), DOSE_EFFECTS)
        self.options["smooth"] = True
        self.acceptable_selections.add("dose")

    def add_product(self, rng: np.random.Generator, is_named: bool) -> None:
        """Add two features that matter only together. The fit is told so, or must learn it."""
        heat, rain = rng.uniform(-2, 2, (2, self.n_rows))
        self.X["heat"], self.X["rain"] = heat, rain
        self.signal += np.outer(heat * rain / (heat * rain).std(), PRODUCT_EFFECTS)
        self.options |= {"interactions": [("heat", "rain")]} if is_named else {"smooth": True}
        self.acceptable_selections |= {"heat", "rain"}

    def add_time(self, rng: np.random.Generator) -> None:
        self.X["time"] = time = rng.uniform(0, 4, self.n_rows)
        phases = np.outer(time, rng.uniform(4, 8, N_TASKS)) + rng.uniform(0, 6, N_TASKS)
        self.nuisance += WAVE_AMPLITUDE * np.sin(phases)
        self.options["dependence"] = ["time"]

    def add_covariate(self, rng: np.random.Generator) -> None:
        """Add an age of about 50 ± 10, whose correlation with the first feature is 0.5."""
        age = 50 + 10 * (0.5 * self.standardized[:, 0] + 0.87 * rng.normal(size=self.n_rows))
        self.X["age"] = age
        self.nuisance += np.outer((age - 50) / 10, AGE_EFFECTS)
        self.options["covariates"] = ["age"]
        self.acceptable_selections.add("age")

    def add_exposure(self, rng: np.random.Generator) -> None:
        self.exposure = rng.uniform(0.3, 3, self.n_rows)
        self.X["days"] = self.exposure
        self.options["exposure"] = "days"

    def add_random_effect(
        self, name: str, levels: np.ndarray, std: float, rng: np.random.Generator
    ) -> None:
        """Add a column of levels, which are numbered from zero, and a normal effect for each."""
        self.X[name] = levels
        self.nuisance += rng.normal(0, std, (levels.max() + 1, N_TASKS))[levels]
        self.options.setdefault("random_effects", []).append(name)

    def add_slopes(self, subjects: np.ndarray, rng: np.random.Generator) -> None:
        """Give each subject a slope on the first feature, which has no effect on average."""
        slopes = rng.normal(0, SUBJECT_SLOPE_STD, (N_SUBJECTS, N_TASKS))
        self.nuisance += slopes[subjects] * self.standardized[:, [0]]
        self.options["random_effects"] = [RandomEffect("subject", slopes="x0")]

    def add_kinship(self, subjects: np.ndarray, rng: np.random.Generator) -> None:
        """Add a part to each subject's effect that it shares with the others of its site."""
        sites = np.arange(N_SUBJECTS) // SUBJECTS_PER_SITE
        std = SUBJECT_EFFECT_STD * np.sqrt(KINSHIP / (1 - KINSHIP))
        self.nuisance += rng.normal(0, std, (sites.max() + 1, N_TASKS))[sites[subjects]]
        kinship = KINSHIP * np.equal.outer(sites, sites) + (1 - KINSHIP) * np.eye(N_SUBJECTS)
        self.options["random_effects"] = [RandomEffect("subject", covariance=pd.DataFrame(kinship))]

    def group_in_pairs(self) -> None:
        """Group the numeric features in pairs, and give each added column a group of its own."""
        pairs = [f"g{j // 2}" for j in range(self.n_features)]
        added_columns = list(self.X)[self.n_features :]
        self.options["groups"] = pairs + added_columns
        partners = [j + 1 if j % 2 == 0 else j - 1 for j in EFFECTS]
        self.acceptable_selections |= {f"x{j}" for j in partners}

    def refer_to_columns_by_position(self) -> None:
        """Replace the names of columns by their positions, since a sparse matrix has no names."""
        position = list(self.X).index

        def by_position(entry: str | RandomEffect) -> int | RandomEffect:
            if isinstance(entry, str):
                return position(entry)
            slopes = [position(name) for name in entry.slopes]
            return RandomEffect(position(entry.column), slopes, entry.covariance)

        for option in ("covariates", "random_effects", "dependence"):
            if option in self.options:
                self.options[option] = [by_position(entry) for entry in self.options[option]]
        if "interactions" in self.options:
            self.options["interactions"] = [(position("heat"), position("rain"))]
        if "exposure" in self.options:
            self.options["exposure"] = position(self.options["exposure"])
        self.acceptable_selections = {f"x{position(name)}" for name in self.acceptable_selections}


def _draw_features(kind: str, n_rows: int, n_features: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the numeric features."""
    values = rng.normal(size=(n_rows, n_features))
    if kind == "correlated":
        # Neighbours have a correlation of 0.8, and each feature keeps its unit variance.
        for j in range(1, n_features):
            values[:, j] = 0.8 * values[:, j - 1] + 0.6 * values[:, j]
    if kind not in NONZERO_PROPORTIONS:
        return values
    is_nonzero = rng.random(values.shape) < NONZERO_PROPORTIONS[kind]
    nonzero_values = 1 + 0.3 * values if kind == "sparse" else 1.0
    return np.where(is_nonzero, nonzero_values, 0.0)


def _in_time_order(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reorder the values of each feature but the causes, so that they rise and fall as a series."""
    ranks = autoregressive(rng, *features.shape, AUTOCORRELATION).argsort(0).argsort(0)
    series = np.take_along_axis(np.sort(features, axis=0), ranks, axis=0)
    series[:, list(EFFECTS)] = features[:, list(EFFECTS)]
    return series


def _draw_design(scenario: Scenario, features: np.ndarray, rng: np.random.Generator) -> _Design:
    """Add the columns that the scenario has besides its numeric features."""
    design = _Design(features)
    if scenario.features == "category":
        design.add_category(rng)
    match scenario.extra:
        case "smooth":
            design.add_curve(rng)
        case "interacting" | "product":
            design.add_product(rng, is_named=scenario.extra == "product")
        case "dependence":
            design.add_time(rng)
        case "covariates":
            design.add_covariate(rng)
        case "exposure":
            design.add_exposure(rng)
            if scenario.likelihood == "binomial":
                design.X["days"] = np.round(N_TRIALS * design.exposure)

    subjects = np.arange(design.n_rows) % N_SUBJECTS
    if scenario.rows in ROWS_WITH_SUBJECTS:
        design.add_random_effect("subject", subjects, SUBJECT_EFFECT_STD, rng)
    if scenario.rows == "nested":
        design.add_random_effect("site", subjects // SUBJECTS_PER_SITE, SITE_EFFECT_STD, rng)

    if scenario.rows == "slopes":
        design.add_slopes(subjects, rng)
    if scenario.rows == "kinship":
        design.add_kinship(subjects, rng)

    if scenario.features == "groups":
        design.group_in_pairs()
    if scenario.features == "sparse":
        design.refer_to_columns_by_position()
    if scenario.extra == "product":
        design.acceptable_selections = design.acceptable_selections | {
            f"{first}:{second}" for first, second in permutations(design.acceptable_selections, 2)
        }
    return design


def _draw_target(
    likelihood: str,
    predictor: np.ndarray,
    noise: np.ndarray,
    shared_noise: np.ndarray,
    exposure: float | np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw one target from its linear predictor.

    ``noise`` is standard normal, and includes ``shared_noise``. A likelihood that has randomness of
    its own takes only the shared part.
    """
    latent = predictor + noise
    match likelihood:
        case "gaussian":
            return 10 + 3 * latent
        case "probit":
            return (latent > LABEL_THRESHOLD).astype(float)
        case "student_t":
            heavy_tailed_noise = rng.standard_t(STUDENT_T_DEGREES_OF_FREEDOM, len(predictor))
            return predictor + shared_noise + heavy_tailed_noise
        case "lognormal":
            return np.exp(latent / 2)
        case "ordinal":
            return np.digitize(latent, ORDINAL_THRESHOLDS).astype(float)
        case "censored":
            return np.maximum(latent, DETECTION_LIMIT)
        case "categorical":
            utilities = np.outer(predictor + shared_noise, [-1, 0, 1])
            utilities += rng.normal(size=utilities.shape)
            return np.array(["a", "b", "c"], object)[utilities.argmax(1)]
        case "binomial":
            trials = np.round(N_TRIALS * exposure).astype(int)
            return rng.binomial(trials, expit(predictor + shared_noise)).astype(float)

    rate = exposure * np.exp(1.5 + (predictor + shared_noise) / 2)
    if likelihood == "zero_inflated":
        rate = rate * (rng.random(len(rate)) > EXCESS_ZERO_PROBABILITY)
    if likelihood != "poisson":
        rate = rate * rng.gamma(NEGATIVE_BINOMIAL_SIZE, 1 / NEGATIVE_BINOMIAL_SIZE, len(rate))
    return rng.poisson(rate).astype(float)


def _draw_targets(scenario: Scenario, design: _Design, rng: np.random.Generator) -> pd.DataFrame:
    """Draw Y for all rows, with no missing values."""
    predictors = design.signal + design.nuisance
    correlation = SHARED_NOISE_CORRELATION if scenario.noise == "shared" else 0.0
    shared_noise = np.sqrt(correlation) * rng.normal(size=design.n_rows)
    noise = shared_noise[:, None] + np.sqrt(1 - correlation) * rng.normal(size=predictors.shape)
    if scenario.rows == "series":
        own_noise = autoregressive(rng, *predictors.shape, AUTOCORRELATION)
        noise = shared_noise[:, None] + np.sqrt(1 - correlation) * own_noise
    columns = {}
    for task, likelihood in enumerate(scenario.task_likelihoods):
        columns[f"y{task}"] = _draw_target(
            likelihood,
            predictor=predictors[:, task],
            noise=noise[:, task],
            shared_noise=shared_noise,
            exposure=design.exposure,
            rng=rng,
        )
        if likelihood == "ordinal" and scenario.extra == "auto_likelihood":
            columns[f"y{task}"] += 1  # Levels that start from zero look like counts.
    return pd.DataFrame(columns)


def _declared_likelihoods(scenario: Scenario) -> list[str | likelihoods.Likelihood]:
    """Give the estimator's option ``likelihood``."""
    with_arguments = {"censored": likelihoods.Censored(lower=DETECTION_LIMIT)}
    if scenario.extra != "exposure":
        with_arguments["binomial"] = likelihoods.Binomial(trials=N_TRIALS)
    return [with_arguments.get(name, name) for name in scenario.task_likelihoods]


def simulate(
    scenario: Scenario, seed: int | list[int], shape: tuple[int, int] | None = None
) -> Simulation:
    """Draw the training and test rows of a scenario.

    ``shape`` replaces the scenario's usual numbers of training rows and of features.
    """
    rng = np.random.default_rng(seed)
    n_train, n_features = shape or SHAPES[scenario.shape]
    features = _draw_features(scenario.features, n_train + N_TEST_ROWS, n_features, rng)
    if scenario.rows == "series":
        features = _in_time_order(features, rng)
    design = _draw_design(scenario, features, rng)
    Y = _draw_targets(scenario, design, rng)
    options = {"likelihood": _declared_likelihoods(scenario), **design.options}
    if scenario.extra == "auto_likelihood":
        options["likelihood"] = "auto"
    if scenario.extra == "statement_prior":
        options["prior"] = priors.R2D2()

    X_train = design.X[:n_train].copy()
    Y_train = Y[:n_train]
    if scenario.targets == "missing":
        Y_train = Y_train.mask(rng.random(Y_train.shape) < MISSING_TARGET_PROPORTION)
    if scenario.extra == "missing_features":
        is_missing = rng.random((n_train, n_features)) < MISSING_FEATURE_PROPORTION
        X_train.iloc[:, :n_features] = np.where(is_missing, np.nan, features[:n_train])
        options["impute"] = True

    rows = rng.choice(n_train, n_train) if scenario.rows == "bootstrap" else np.arange(n_train)
    sample_weight = rng.lognormal(1, 0.5, n_train) if scenario.rows == "weights" else None
    X_train = X_train.iloc[rows].reset_index(drop=True)
    X_test = design.X[n_train:]
    if scenario.features == "sparse":
        X_train = sparse.csr_array(X_train.to_numpy(float))
        X_test = sparse.csr_array(X_test.to_numpy(float))

    signal_variance = design.signal[:n_train].var(0)
    latent_variance = signal_variance + design.nuisance[:n_train].var(0) + 1
    return Simulation(
        X=X_train,
        Y=Y_train.iloc[rows].reset_index(drop=True),
        X_test=X_test,
        Y_test=Y[n_train:],
        sample_weight=sample_weight,
        options=options,
        features=features[rows],
        acceptable_selections=design.acceptable_selections,
        explained_variance=signal_variance / latent_variance,
    )
