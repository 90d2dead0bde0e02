"""scikit-learn estimators: thin wrappers over ``fit_ep`` and the other methods."""
