"""Starts a cluster again and again, as a scheduler does: `scheduler.py FOLDER ps|workers`.

The launcher runs it as a single task, for the sake of the namespace. Its tasks are forks, so that
TensorFlow is imported only once. Each life's exit codes go to `FOLDER/codes.json`.
"""

import json
import os
import pathlib
import signal
import sys
import time

import keras
import long_run
import tensorflow as tf

from tf_generic_adam import distribute
from tf_generic_adam.distribute._checkpoint import pieces
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints
from tf_generic_adam.distribute._cluster.sigterm import Sigterm
from tf_generic_adam.distribute._cluster.strategy import cluster_of
from tf_generic_adam.distribute._loop.per_worker_batches import PerWorkerBatches

FOLDER, HAS_PS = pathlib.Path(sys.argv[1]), sys.argv[2] == "ps"
TASKS = ["chief 0", "ps 0"] * HAS_PS + ["worker 0", "worker 1"]
# In each life, the round after which tasks get SIGTERM, and those tasks.
LIVES = [(3, ["worker 1"]), (14, ["ps 0" if HAS_PS else "worker 0"]), (27, TASKS), (0, [])]


class Preempt(keras.callbacks.Callback):
    def __init__(self, at, tasks):
        self.at, self.tasks, self.rounds = at, tasks, 0

    def on_train_batch_end(self, batch, logs=None):
        self.rounds += 1
        if not distribute.is_chief():
            return
        print(f"round {self.rounds}.")
        if self.rounds == self.at:
            for task in self.tasks:
                os.kill(int((FOLDER / task).read_text()), signal.SIGTERM)
            # The rounds are so short that the run could end before the news reaches the chief.
            while HAS_PS and not Sigterm.active.received:
                time.sleep(0.05)


def outlasting_the_timeout(function, settings):
    """`function`, which takes longer than a timeout that holds only meanwhile."""

    def call(*arguments):
        before, settings["timeout"] = settings["timeout"], 1
        time.sleep(2.5)
        result = function(*arguments)
        settings["timeout"] = before
        return result

    return call


def train(task, at, signalled):
    signal.signal(signal.SIGTERM, lambda *_: print(f"own handler of {task}."))
    with distribute.get_strategy().scope():
        model = long_run.build()
    data, evaluated = long_run.own_batches, []
    if not HAS_PS:
        # Global batches, so that each kind of data is pre-empted in one kind of cluster.
        shards = [data(tf.distribute.InputContext(2, i)) for i in range(2)]
        data = tf.data.Dataset.zip(*shards).map(lambda *shares: long_run.joined(shares))
    settings = vars(cluster_of(model.distribute_strategy))
    if at == 3:
        pieces.write_weights = outlasting_the_timeout(pieces.write_weights, settings)
    if at == 3 and not HAS_PS and not distribute.is_chief():
        # This worker waits while the chief saves.
        Checkpoints.save = lambda *_: settings.update(timeout=1)
    if at == 14 and HAS_PS:
        PerWorkerBatches._drop = outlasting_the_timeout(PerWorkerBatches._drop, settings)

    def evaluate(epoch, logs):
        if epoch == long_run.EPOCHS - 1:
            evaluated.append(distribute.evaluate(model, (long_run.X, long_run.Y), verbose=0))

    callbacks = [
        Preempt(at, signalled),
        keras.callbacks.CSVLogger(FOLDER / "log.csv"),
        keras.callbacks.LambdaCallback(on_epoch_end=evaluate),
    ]
    history = distribute.fit(
        model, data, long_run.EPOCHS, long_run.STEPS, None, callbacks, FOLDER / "run", verbose=0
    )
    if distribute.is_chief():
        model.save(FOLDER / "model.keras")
        (FOLDER / "results.json").write_text(json.dumps([history.history, evaluated]))


def fail(task, ending):
    """Outside `fit`, a worker that gets SIGTERM leaves alone. Then the chief ends badly."""
    cluster = cluster_of(distribute.get_strategy())
    os.kill(int((FOLDER / "worker 1").read_text()), signal.SIGTERM)
    while not cluster.dead("worker"):
        time.sleep(0.1)
    ending()


def main():
    jobs, codes = {}, []
    for port, task in enumerate(TASKS, 2222):
        jobs.setdefault(task.split()[0], []).append(f"127.0.0.1:{port}")
    lives = [(train, *life) for life in LIVES]
    lives += [(fail, lambda: sys.exit(3)), (fail, lambda: 1 / 0)] * HAS_PS
    for script, *arguments in lives:
        pids = []
        for task in TASKS:
            if not (pid := os.fork()):
                own = dict(zip(("type", "index"), task.split()))
                os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": own})
                return script(task, *arguments)
            (FOLDER / task).write_text(str(pid))
            pids.append(pid)
        codes.append([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])
        print("exit codes", codes[-1])
    (FOLDER / "codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    main()
