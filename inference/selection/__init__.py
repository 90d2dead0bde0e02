"""Which features have an effect: what is worked out after any method has fitted the model."""
