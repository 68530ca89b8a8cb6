"""Prints the tables of `docs/performance.md`."""

import importlib

import keras
from absl import app, flags

# Each table's module and function. Some need TensorFlow, so they are imported late.
TABLES = {
    "dense": "updates.dense",
    "narrow": "updates.narrow",
    "options": "updates.options",
    "lazy": "updates.lazy_rows",
    "interfaces": "updates.interfaces",
    "fit": "fits.steps",
    "embeddings": "fits.embeddings",
}
if keras.backend.backend() == "tensorflow":
    TABLES |= {"losses": "losses.table", "state": "state.table", "rounds": "rounds.table"}
DEFAULT = list(TABLES)
# This one needs XLA's GPU compiler.
TABLES["gpu_bytes"] = "gpu_bytes.table"
ONLY = flags.DEFINE_list("only", DEFAULT, "The tables to measure.")
flags.register_validator("only", lambda names: set(names) <= set(TABLES), f"From {list(TABLES)}")


def main(argv: list[str]) -> None:
    for name in ONLY.value:
        print(f"\n## {name}\n")
        module, function = TABLES[name].split(".")
        columns: list[str] = []
        for row in getattr(importlib.import_module(f"benchmarks.{module}"), function)():
            if not columns:
                columns = list(row)
                print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
            print("|", " | ".join(row.get(column, "") for column in columns), "|", flush=True)


app.run(main)
