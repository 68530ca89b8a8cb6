import csv

import keras
import numpy as np
import pytest
from helpers import batches, small_model, train
from test_keras import expected

from tf_generic_adam import GenericAdam, presets
from tf_generic_adam.callbacks import AdamMonitor


def test_logs_equal_the_reference(tmp_path):
    model = small_model(keras.optimizers.LossScaleOptimizer(presets.adaema(0.01), 2.0))
    history = train(
        model, 4, callbacks=[AdamMonitor(), keras.callbacks.CSVLogger(tmp_path / "log")]
    )
    options = dict(epsilon=0, bias_correction=False, beta_2=lambda t: 1 - 1 / t)
    reference = expected(4, learning_rate=lambda t: 0.01 / t**0.5, **options)
    sizes = 0.005 / np.sqrt(np.concatenate([v.ravel() for v in reference.v]))
    figures = dict(alpha=0.005, beta=0.9, theta=0.75, chi=0.01, skipped_updates=0)
    figures |= dict(
        step_size_min=sizes.min(), step_size_mean=sizes.mean(), step_size_max=sizes.max()
    )
    (row,) = csv.DictReader((tmp_path / "log").read_text().splitlines())
    for name, figure in figures.items():
        assert history.history[name] == [pytest.approx(figure, rel=1e-4)]
        assert float(row[name]) == pytest.approx(figure, rel=1e-4)


def test_counts_skipped_updates():
    model, (x, y) = small_model(GenericAdam(skip_nonfinite=True)), batches(1)
    history = model.fit(x, y * np.nan, epochs=2, callbacks=[AdamMonitor()], verbose=0).history
    assert history["skipped_updates"] == [1, 2] and np.isnan(history["step_size_mean"]).all()


def test_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="GenericAdam"):
        train(small_model("sgd"), 1, callbacks=[AdamMonitor()])
