"""Reading the data with a model's terms, some of which are chosen by a preliminary fit."""
