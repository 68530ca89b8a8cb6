"""Finds the layers, optimizers and other objects that a model holds, even untracked ones."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import keras

Kind = TypeVar("Kind")


def _layer_attributes(value: object) -> Iterable[object]:
    return vars(value).values() if isinstance(value, keras.Layer) else ()


def find(
    root: object,
    *kinds: type[Kind],
    contents: Callable[[object], Iterable[object]] = _layer_attributes,
) -> list[Kind]:
    """Each object of these kinds that can be reached from `root`, once, the nearest first.

    The search looks into lists, tuples and dicts, and into any other object through `contents`.
    Checkpoints number layers and optimizers in this order, so it must not change.
    """
    seen: dict[int, object] = {}
    objects: list[object] = []

    def visit(value: object) -> None:
        if id(value) in seen:
            return
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)
        else:
            objects.append(value)

    visit(root)
    # The list grows as it is read.
    for owner in objects:
        for value in contents(owner):
            visit(value)
    return [each for each in objects if isinstance(each, kinds)]


def held(value: object, kind: type[Kind]) -> list[Kind]:
    """The objects of `kind` in nested lists, tuples and dicts. No layer is looked into."""
    return find(value, kind, contents=lambda _: ())


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """The model, and every layer that it holds at any depth."""
    return find(model, keras.Layer)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled optimizer, and any other in an attribute of the model or of a layer."""
    return find(model, keras.Optimizer)


def inner_optimizers(optimizers: list[keras.Optimizer]) -> list[keras.Optimizer]:
    """Those inside wrappers such as a `MultiOptimizer` or a `LossScaleOptimizer`, at any depth."""

    def attributes(value: object) -> Iterable[object]:
        return vars(value).values() if isinstance(value, keras.Optimizer) else ()

    return find(optimizers, keras.Optimizer, contents=attributes)[len(optimizers) :]
