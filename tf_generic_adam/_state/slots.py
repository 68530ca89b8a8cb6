"""The arrays that the optimizer keeps for each variable."""

import dataclasses
import zlib
from typing import Generic, NamedTuple, Self, TypeVar

from tf_generic_adam._options.settings import Settings
from tf_generic_adam._types import Shape, Variable
from tf_generic_adam._variables import dtype_of, is_overwritten, path_of, shape_of, working_dtype

T = TypeVar("T")

# The dtype of the one word that holds both narrow moments. See `quantize.py`.
WORD_DTYPES = {"bfloat16": "float32", "int8": "float16"}


class Slots(NamedTuple, Generic[T]):
    """A record with an entry for each array that belongs to a trained variable.

    The entries are the arrays themselves, their variables or their dtypes. A slot that the
    options do not need is None.
    """

    weights: T | None = None
    # m
    momentum: T | None = None
    # √v, which has the range of g where v would overflow.
    velocity_root: T | None = None
    # Both of the above in one word, with a narrow `state_dtype`.
    momentum_and_velocity: T | None = None
    # √u, with `amsgrad`.
    max_velocity_root: T | None = None
    # The moving average of the weights, with `use_ema`.
    average: T | None = None
    # What 16-bit weights and averages lack, so that small steps add up. See `remainder.py`.
    weights_remainder: T | None = None
    average_remainder: T | None = None
    # Within an accumulation window: Σ g / `headroom`, and for `lazy`, where g was given.
    gradient_sum: T | None = None
    touched: T | None = None

    def items(self) -> list[tuple[str, T]]:
        return [(name, x) for name, x in zip(self._fields, self, strict=True) if x is not None]

    def for_step(self, ends_window: bool = False) -> "Slots[T]":
        """What the rule reads and writes."""
        own = self._replace(average=None, average_remainder=None)
        return own if ends_window else own._replace(gradient_sum=None, touched=None)

    def for_average(self) -> "Slots[T]":
        """What the moving average needs."""
        return Slots(
            weights=self.weights,
            weights_remainder=self.weights_remainder,
            average=self.average,
            average_remainder=self.average_remainder,
        )

    def for_window(self) -> "Slots[T]":
        """What accumulating needs."""
        return Slots(gradient_sum=self.gradient_sum, touched=self.touched)


def headroom(calls: int) -> int:
    """What `gradient_sum` divides each of `calls` gradients by, so that it cannot overflow.

    A power of two divides exactly, so gradients that cancel leave nothing behind.
    """
    return 1 << (calls - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """A trained variable, as far as its state depends on it or a file describes it."""

    shape: Shape
    dtype: str
    path: str
    is_overwritten: bool
    # A CRC-32 of its values when they were saved.
    checksum: int | None = None

    @classmethod
    def of(cls, variable: Variable) -> Self:
        return cls(
            shape_of(variable), dtype_of(variable), path_of(variable), is_overwritten(variable)
        )

    @property
    def shape_code(self) -> int:
        """A checksum of the shape and the dtype that is exact in float32, and never 0."""
        return zlib.crc32(f"{list(self.shape)}{self.dtype}".encode()) % 2**23 + 1

    @property
    def working_dtype(self) -> str:
        return working_dtype(self)


@dataclasses.dataclass(frozen=True)
class Storage:
    """The settings that decide which slots there are."""

    state_dtype: str | None
    amsgrad: bool
    use_ema: bool
    lazy: bool
    gradient_accumulation_steps: int | None
    # "float32" stands for the whole copies of formats 1 and 2.
    remainder_dtype: str = "int16"

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.state_dtype,
            settings.amsgrad,
            settings.use_ema,
            settings.lazy,
            settings.gradient_accumulation_steps,
            "int8" if settings.state_dtype == "int8" else "int16",
        )

    def saved_at(self, window: int) -> Self:
        """What is worth saving, `window` calls into an accumulation window."""
        return self if window else dataclasses.replace(self, gradient_accumulation_steps=None)

    def moments_dtype(self, weight: WeightSpec) -> str:
        return self.state_dtype or weight.working_dtype

    def dtypes(self, weight: WeightSpec) -> Slots[str]:
        """The dtype of each slot that `weight` has."""
        working, accumulates = weight.working_dtype, bool(self.gradient_accumulation_steps)
        if weight.is_overwritten:
            return Slots(gradient_sum=working if accumulates else None)
        moments = self.moments_dtype(weight)
        remainder = None if weight.dtype == working else self.remainder_dtype
        word = WORD_DTYPES.get(moments)
        return Slots(
            momentum=None if word else moments,
            velocity_root=None if word else moments,
            momentum_and_velocity=word,
            max_velocity_root=("bfloat16" if word else moments) if self.amsgrad else None,
            average=weight.dtype if self.use_ema else None,
            weights_remainder=remainder,
            average_remainder=remainder if self.use_ema else None,
            gradient_sum=working if accumulates else None,
            touched="bool" if accumulates and self.lazy else None,
        )
