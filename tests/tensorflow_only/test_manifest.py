"""The Kubeflow manifest says what a run needs. No Kubernetes cluster is involved."""

import json
import re

import pytest
from scripts import ROOT

from tf_generic_adam.distribute._cluster.tf_config import read_tf_config

yaml = pytest.importorskip("yaml")
JOB, POLICY = yaml.safe_load_all((ROOT / "examples/distributed_tfjob.yaml").read_text())
REPLICAS = JOB["spec"]["tfReplicaSpecs"]


def test_every_task_is_restarted_and_none_outlives_the_job():
    assert (JOB["apiVersion"], JOB["kind"]) == ("kubeflow.org/v1", "TFJob")
    assert JOB["spec"]["runPolicy"]["cleanPodPolicy"] in ("Running", "All")
    assert {spec["restartPolicy"] for spec in REPLICAS.values()} == {"OnFailure"}


@pytest.mark.parametrize("kind", REPLICAS)
def test_each_task_runs_the_example_with_checkpoints_that_last(kind):
    pod = REPLICAS[kind]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    python, script, flag = container["command"]
    name, folder = re.fullmatch(r"--(\w+)=(.*)", flag).groups()
    assert (container["name"], python, name) == ("tensorflow", "python", "checkpoint_dir")
    assert f'DEFINE_string("{name}"' in (ROOT / script).read_text()
    (mount,) = container["volumeMounts"]
    assert folder.startswith(f"{mount['mountPath']}/") and mount["name"] == volume["name"]
    assert "persistentVolumeClaim" in volume and pod["terminationGracePeriodSeconds"] > 30


def test_the_tasks_make_a_cluster(monkeypatch):
    jobs = {
        kind.lower(): [f"{kind.lower()}-{i}:2222" for i in range(spec["replicas"])]
        for kind, spec in REPLICAS.items()
    }
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": "chief"}}))
    assert read_tf_config(1).is_chief and read_tf_config(1).jobs == jobs


def test_only_the_jobs_pods_reach_its_servers():
    own = {"matchLabels": {"training.kubeflow.org/job-name": JOB["metadata"]["name"]}}
    assert POLICY["spec"]["podSelector"] == own
    assert POLICY["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]
