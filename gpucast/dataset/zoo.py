"""The recipes of the models in `gpucast.graph.models.zoo`, whose names the importers need without importing torch."""

import json

from gpucast.graph.recipe import Recipe

PREFIX = "gpucast.graph.models.zoo:"


def recipe(factory: str, **arguments: float) -> Recipe:
    return Recipe(model=PREFIX + factory, config=json.dumps(arguments, sort_keys=True))
