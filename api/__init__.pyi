from . import datasets as datasets
from . import likelihoods as likelihoods
from . import plots as plots
from . import priors as priors
from ._estimators.classifier import SparseMultiTaskClassifier as SparseMultiTaskClassifier
from ._estimators.fit_dataset import fit_dataset as fit_dataset
from ._estimators.regressor import SparseMultiTaskRegressor as SparseMultiTaskRegressor
from ._files.dataset import Dataset as Dataset
from ._files.dataset import read_dataset as read_dataset
from ._files.later_files import read_features as read_features
from ._report.page import write_report as write_report
from .inference.calibration import Calibration as Calibration
from .inference.calibration import calibrate as calibrate
from .inference.compare import Comparison as Comparison
from .inference.compare import compare as compare
from .inference.cross_validation import cross_validate as cross_validate
from .inference.data.statistics import Statistics as Statistics
from .inference.entry import fit_ep as fit_ep
from .inference.entry import fit_gibbs as fit_gibbs
from .inference.entry import fit_nuts as fit_nuts
from .inference.entry import fit_vi as fit_vi
from .inference.prior_check import PriorCheck as PriorCheck
from .inference.prior_check import check_prior as check_prior
from .inference.public import Posterior as Posterior
from .inference.public import load as load
from .models._model import Model as Model

__version__: str
