from . import datasets as datasets
from . import likelihoods as likelihoods
from . import plots as plots
from . import priors as priors
from ._estimators.classifier import SparseMultiTaskClassifier as SparseMultiTaskClassifier
from ._estimators.regressor import SparseMultiTaskRegressor as SparseMultiTaskRegressor
from ._estimators.workflow import fit_dataset as fit_dataset
from ._files.dataset import Dataset as Dataset
from ._files.dataset import read_dataset as read_dataset
from ._files.later import read_features as read_features
from ._report.page import write_report as write_report
from .inference._auto.cross_validation import cross_validate as cross_validate
from .inference._auto.entry import fit_ep as fit_ep
from .inference._auto.entry import fit_gibbs as fit_gibbs
from .inference._auto.entry import fit_nuts as fit_nuts
from .inference._auto.entry import fit_vi as fit_vi
from .inference._compare import Comparison as Comparison
from .inference._compare import compare as compare
from .inference._data.statistics import Statistics as Statistics
from .inference._posterior import Posterior as Posterior
from .inference._posterior import load as load
from .models._model import Model as Model

__version__: str
