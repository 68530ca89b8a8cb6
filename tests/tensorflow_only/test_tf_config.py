"""`TF_CONFIG` as schedulers write it. No server is started."""

import json

import pytest
import tensorflow as tf
from helpers import batches, small_model

from tf_generic_adam import distribute
from tf_generic_adam.distribute._cluster.multi_worker import communication
from tf_generic_adam.distribute._cluster.tf_config import read_tf_config

A, B, C = ([f"127.0.0.1:{port}"] for port in (1, 2, 3))


def config(job="worker", index=0, **jobs):
    task = {"type": job} | ({} if index is None else {"index": index})
    return json.dumps({"cluster": jobs, "task": task, "environment": "cloud"})


@pytest.mark.parametrize(
    "text, jobs, task, is_chief",
    [
        (config(worker=A + B, evaluator=C), {"worker": A + B}, ("worker", 0), True),
        (config("master", None, master=A, worker=B), {"chief": A, "worker": B}, ("chief", 0), True),
        (config(master=A, worker=B), {"chief": A, "worker": B}, ("worker", 0), False),
        (config(index="1", worker=A + B, ps=[]), {"worker": A + B}, ("worker", 1), False),
        (config(worker=A + B, ps=C), {"chief": A, "worker": B, "ps": C}, ("chief", 0), True),
        (config("worker", 1, worker=A + B, ps=C), None, ("worker", 0), False),
        (config("ps", worker=A + B, ps=C), None, ("ps", 0), False),
        (config("evaluator", worker=A + B), None, ("evaluator", 0), False),
    ],
)
def test_clusters(text, jobs, task, is_chief, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    cluster = read_tf_config(1)
    assert (cluster.job, cluster.index) == task and distribute.is_chief() == is_chief
    assert jobs is None or cluster.jobs == jobs


@pytest.mark.parametrize(
    "text",
    [
        '{"environment": "cloud"}',
        '{"cluster": {}, "task": {}}',
        config("master"),
        config("chief", chief=A),
        json.dumps({"cluster": {"worker": A}}),
    ],
)
def test_a_task_on_its_own(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    assert type(distribute.get_strategy(2)) is tf.distribute.MirroredStrategy
    assert distribute.is_chief()


def test_an_evaluator_evaluates_alone_and_does_not_train(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config("evaluator", worker=A + B, evaluator=C))
    with distribute.get_strategy(2).scope():
        model = small_model("sgd")
    expected = small_model("sgd").evaluate(*batches(1), verbose=0)
    assert distribute.evaluate(model, batches(1), verbose=0) == pytest.approx(expected)
    with pytest.raises(ValueError, match="evaluator"):
        distribute.fit(model, batches(1))


@pytest.mark.parametrize(
    "text, field",
    [
        ("{'cluster': 1}", "must be JSON"),
        ("[]", "`cluster` and `task`"),
        ('{"cluster": []}', "`cluster`"),
        ('{"sparseCluster": {}}', "`sparseCluster`"),
        (json.dumps({"cluster": {"worker": A + B}}), "`task`"),
        (config(index=1), "`cluster`"),
        (config(workers=A), "`cluster`.*'workers'"),
        (config(worker=A[0]), "`cluster.worker`"),
        (config(worker=["127.0.0.1"]), r"`cluster.worker\[0\]`"),
        (config(worker=A * 2), r"`cluster.worker\[1\]`"),
        (config(worker=A, ps=B), "`cluster.worker`"),
        (config("chief", chief=A, ps=B), "`cluster.worker`"),
        (config("chief", chief=A + B), "`cluster.chief`"),
        (config("chief", chief=A, master=B), "`cluster.master`"),
        (config("ps", worker=A), "`task.type`"),
        (config(index=1, worker=A), "`task.index`"),
        (config(index="first", worker=A), "`task.index`"),
        (config(index=None, worker=A + B), "`task.index`"),
    ],
)
def test_malformed(text, field, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=field):
        read_tf_config(1)


def test_workers_with_gpus_use_nccl():
    assert [communication(gpus).implementation.name for gpus in (0, 2)] == ["AUTO", "NCCL"]


def test_one_gpu_leaves_keras_its_default_xla(monkeypatch):
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    for listing in ("list_logical_devices", "list_physical_devices"):
        monkeypatch.setattr(tf.config, listing, lambda *kind: [gpu])
    with distribute.get_strategy().scope():
        model = small_model("sgd")
    assert model.jit_compile is small_model("sgd").jit_compile is True
