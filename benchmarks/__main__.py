"""Prints the tables of `docs/performance.md`."""

from absl import app, flags

from benchmarks import fits, rounds, startup, updates

TABLES = {
    "dense": updates.dense,
    "options": updates.options,
    "sparse": updates.sparse,
    "interfaces": updates.interfaces,
    "scaling": updates.scaling,
    "fit": fits.steps,
    "rounds": rounds.table,
    "startup": startup.first_step,
    "memory": startup.peak_memory,
}
ONLY = flags.DEFINE_list("only", list(TABLES), "The tables to measure.")
flags.register_validator("only", lambda names: set(names) <= set(TABLES), f"From {list(TABLES)}")


def main(argv: list[str]) -> None:
    for name in ONLY.value:
        print(f"\n## {name}\n")
        columns: list[str] = []
        for row in TABLES[name]():
            if not columns:
                columns = list(row)
                print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
            print("|", " | ".join(row.get(column, "") for column in columns), "|", flush=True)


app.run(main)
