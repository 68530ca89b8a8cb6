"""The runner for a strategy with a single replica."""

import tensorflow as tf

from tf_generic_adam.distribute._loop.batches import BatchSource
from tf_generic_adam.distribute._runners.runner import RoundFunction, RoundResult, Runner
from tf_generic_adam.distribute._step.changes import Counts
from tf_generic_adam.distribute._step.replica_batch import Nest
from tf_generic_adam.distribute._step.step import Step


class OneDeviceRunner(Runner):
    """Nothing needs summing, so Keras' own function does a round, under XLA if the model asks."""

    def compile(self, step: Step, source: BatchSource) -> RoundFunction:
        # Keras puts the function that it makes on the model, where ours must stay.
        name = step.name.replace("step", "function")
        installed = getattr(self.model, name)
        getattr(self.model, f"make_{name}")(force=True)
        function = getattr(self.model, name)
        setattr(self.model, name, installed)
        split = tf.function(source.replica_batches, autograph=False).get_concrete_function(
            source.signature
        )

        def one_round(fetched: Nest, stop: bool) -> RoundResult:
            (replica_batch,) = split(fetched)
            counts = Counts(int(replica_batch.examples), int(replica_batch.has_data), int(stop))
            if counts.should_commit():
                return RoundResult(counts, function([replica_batch.data]))
            if step.name == "predict_step":
                outputs = function([replica_batch.data])
                return RoundResult(counts, tf.nest.map_structure(lambda x: x[:0], outputs))
            return RoundResult(counts, None)

        return one_round
