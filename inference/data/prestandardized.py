"""This module marks a model whose data are on the standardised scale already."""

import dataclasses

from ...models._model import Model


class PrestandardizedModel(Model):
    """This is a model for data that were simulated on the standardised scale.

    A fit must not scale such data again, so ``standardize`` is False. But nor may it adapt the
    hyperpriors to the spread of Y, as it does for other data that it does not scale. Either step
    would make the fitted prior depend on Y, and so differ from the prior that was simulated.
    """

    @classmethod
    def of(cls, model: Model) -> "PrestandardizedModel":
        """Copy a model's declaration."""
        arguments = {field.name: getattr(model, field.name) for field in dataclasses.fields(Model)}
        arguments["standardize"] = False
        return cls(**arguments)
