"""A likelihood says how a target y arises from its *linear predictor*, f = wᵀx + μ.

``base.py`` has the base class, and ``tasks.py`` holds the likelihoods of all the tasks of a fit.
The built-in likelihoods are in ``latent.py``, ``censored.py``, ``discrete.py``, ``classes.py``,
``counts.py``, ``binomial.py`` and ``student_t.py``. The remaining modules are numerical tools.

An *observation* is one target of one row. The methods of a likelihood treat each observation
separately. Their arguments are NumPy or JAX arrays that broadcast together, with the tasks on the
last axis. A missing target is NaN, and callers discard whatever a method returns for it. Classes
are the exception: one observation then spans several tasks, as ``classes.py`` explains.

Throughout the package:

- ``noise`` is the noise variance σ².
- ``mean`` and ``variance`` describe a normal distribution of f, over which a method averages.
- A *score* is a derivative of a log-likelihood, and *information* is minus its second derivative.
- In EP, the *cavity* is the normal distribution of f given all the data but one observation. Times
  that observation's likelihood it is the *tilted distribution*, whose normaliser is Z. The *site*
  is the Gaussian factor that, in place of the likelihood, gives the same mean and variance.
"""
