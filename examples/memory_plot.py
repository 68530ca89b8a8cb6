"""Draws the manual's chart of bytes for each weight, from the sizes of real optimizers' state."""

import pathlib
from typing import NamedTuple

import keras
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from tf_generic_adam import GenericAdam

OUTPUT_DIR = flags.DEFINE_string("output_dir", "results", "Gets memory.png.")


class Setup(NamedTuple):
    label: str
    optimizer: keras.Optimizer
    dtype: str = "float32"
    # With `shard_state`, the devices that divide the state between them.
    devices: int = 1

    def bytes_a_weight(self) -> list[float]:
        """For the weight, its gradient and the optimizer."""
        weight = keras.Variable("zeros", (1024, 1024), self.dtype)
        self.optimizer.build([weight])
        state = sum(variable.numpy().nbytes for variable in self.optimizer.variables)
        return [weight.numpy().itemsize] * 2 + [state / 2**20 / self.devices]


def main(argv: list[str]) -> None:
    setups = [
        Setup("Stock Adam", keras.optimizers.Adam()),
        Setup("bfloat16 weights", GenericAdam(), "bfloat16"),
        Setup("16-bit state", GenericAdam(state_dtype="bfloat16")),
        Setup("8-bit state", GenericAdam(state_dtype="int8")),
        Setup("bfloat16 weights, 8-bit state", GenericAdam(state_dtype="int8"), "bfloat16"),
        Setup("The same on 8 devices", GenericAdam(state_dtype="int8"), "bfloat16", devices=8),
    ]
    sizes = np.array([setup.bytes_a_weight() for setup in setups])
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes, labels = figure.subplots(), [setup.label for setup in setups]
    for i, part in enumerate(["Weight", "Gradient", "Optimizer"]):
        bars = axes.barh(labels, sizes[:, i], left=sizes[:, :i].sum(1), label=part)
    axes.bar_label(bars, [f"{total:.3g}" for total in sizes.sum(1).round(1)], padding=3)
    axes.set(xlabel="Bytes for each weight, on each device", xlim=(0, 17.5))
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    path = pathlib.Path(OUTPUT_DIR.value).expanduser() / "memory.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")


if __name__ == "__main__":
    app.run(main)
