"""Parts of the model that several methods fit in the same way."""
