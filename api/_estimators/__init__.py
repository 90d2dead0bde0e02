"""The scikit-learn estimators, and ``fit_dataset``. They wrap the methods, chosen by name."""
