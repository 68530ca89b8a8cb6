"""Each experiment runs, and Transformer-XL is what it claims to be."""

import csv
import dataclasses
import os

import numpy as np
import pytest
import tensorflow as tf
from common import curves, plots, text, transformer_xl
from scripts import ROOT, Launch, run


def last_values(folder, name):
    assert (folder / f"{name}.png").stat().st_size > 5000
    rows = csv.DictReader((folder / f"{name}.csv").read_text(encoding="utf-8").splitlines())
    values = {(row["panel"], row["quantity"], row["curve"]): float(row["y"]) for row in rows}
    assert np.isfinite([*values.values()]).all()
    return values


@pytest.mark.slow
def test_counterexample_matches_the_float64_table(tmp_path):
    run("examples/counterexample.py", f"--output_dir={tmp_path}")
    ends = list(last_values(tmp_path, "counterexample").values())
    np.testing.assert_allclose(ends[:5], [0.928, 0.919, 0.913, -0.342, -0.980], atol=5e-4)


@pytest.mark.slow
def test_quadratic_has_the_slope_of_the_theory(tmp_path):
    options = ["--batch_sizes=8,32,128", "--max_steps=16384", f"--output_dir={tmp_path}"]
    output = run("examples/minibatch_quadratic.py", *options).stdout
    assert -1.15 < float(output.partition("fitted slope: ")[2].split()[0]) < -0.85


@pytest.mark.slow
def test_lenet_with_each_variant(tmp_path):
    options = [f"--variant={name}" for name in ("paper", "tuned", "epochs")]
    options += ["--optimizers=r=0.25", "--epochs=1", "--limit=1280", f"--output_dir={tmp_path}"]
    run("examples/schedules_on_images.py", *options)
    values = last_values(tmp_path, "lenet")
    paper, tuned, by_epoch = (y for key, y in values.items() if key[1] == "training loss")
    # Both take longer steps.
    assert tuned < paper and by_epoch < paper


@pytest.mark.slow
def test_convergent_adam_solves_the_counterexample_and_trains_as_adam(tmp_path):
    script = ["examples/compare_adams.py", f"--output_dir={tmp_path}"]
    run(*script)
    adam, convergent, with_decay = last_values(tmp_path, "compare_counterexample").values()
    assert convergent < -0.98 and min(adam, with_decay) > 0.4
    options = ["--steps=8", "--points=2", "--limit=256", "--optimizers=adam,convergent_adam"]
    run(*script, "--task=lenet", *options)
    adam, convergent, *_ = last_values(tmp_path, "compare_lenet").values()
    assert convergent == pytest.approx(adam, rel=1e-4)
    run("examples/memory_plot.py", f"--output_dir={tmp_path}")
    run("examples/readme_plot.py", f"--output_dir={tmp_path}")
    assert (tmp_path / "readme.png").stat().st_size > 5000


def test_panels_share_their_scale_and_a_single_line_has_no_legend():
    found = curves.Curves()
    for title, y in (("low", 0.02), ("high", 0.3)):
        found.runs(curves.Panel(title, "loss"), "adam")[0] = [(1, 2 * y), (20_000, y)]
    figure = plots.figure(found, "updates", "linear", "log")
    figure.draw_without_rendering()
    low, high = figure.axes
    assert low.get_ylim() == high.get_ylim() and not (figure.legends or low.get_legend())
    assert {"0.02", "0.5", "20,000"} <= {
        label.get_text() for label in low.get_yticklabels() + low.get_xticklabels()
    }


@pytest.mark.slow
def test_resnet_on_mock_cifar100(tmp_path):
    program = """import runpy, sys
sys.path.insert(0, "examples")
import common, tensorflow_datasets as tfds
from common import data
data._probe = lambda urls: None
with tfds.testing.mock_data(num_examples=8):
    runpy.run_path("examples/schedules_on_images.py", run_name="__main__")"""
    options = ["--model=resnet18", "--dataset=cifar100", "--optimizers=r=1", "--width=4"]
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path)}
    run("-c", program, *options, f"--output_dir={tmp_path}", env=environment)
    assert (
        last_values(tmp_path, "resnet18")["η = 0.001", "training loss", "r=1"] > 3
    )  # log 100 is 4.6.


@pytest.mark.slow
def test_parameter_server_workers_give_the_curve_of_one_process(tmp_path):
    script = [ROOT / "examples/minibatch_lenet.py", "--steps=10", "--batch_sizes=16"]
    script += ["--optimizers=sgd", f"--output_dir={tmp_path}", "--append"]
    run(*script)
    Launch("--workers=2", "--ps=1", *script, f"--export_dir={tmp_path}/lenet").finish()
    alone, shared = last_values(tmp_path, "minibatch_lenet").values()
    assert shared == pytest.approx(alone, rel=1e-4) and os.listdir(tmp_path / "lenet") == ["1"]


def test_distributed_example_exports_once(tmp_path):
    launch = Launch(ROOT / "examples/distributed.py", "--epochs=1", f"--export_dir={tmp_path}")
    assert "[worker 0] test accuracy: 0." in launch.finish() and os.listdir(tmp_path) == ["1"]


@pytest.mark.slow
def test_language_model(tmp_path):
    options = [
        "--steps=10",
        "--batch_sizes=4",
        "--valid_segments=2",
        f"--export_dir={tmp_path}/model",
    ]
    run("examples/language_model.py", *options, f"--output_dir={tmp_path}")
    assert len(last_values(tmp_path, "language_model")) == 3


def test_text_reads_alike_however_it_was_saved(tmp_path):
    (tmp_path / "a").write_bytes(b" = Title = \n\n the <unk> caf\xc3\xa9 the \n")
    (tmp_path / "b").write_bytes(b"\xef\xbb\xbf= Title =\r\nthe\t<unk>  caf\xc3\xa9 the")
    words = text.vocabulary(tmp_path / "a", 4)
    assert list(words) == ["<unk>", "=", "<eos>", "the"]
    for name in "ab":
        assert text.tokens(tmp_path / name, words).tolist() == [1, 0, 1, 2, 3, 0, 0, 3, 2]
    (tmp_path / "c").write_text("the title", encoding="utf-16")
    with pytest.raises(SystemExit, match="UTF-8"):
        text.tokens(tmp_path / "c", words)


TINY = dataclasses.replace(transformer_xl.CONFIGS["small"], length=4, cutoffs=(3, 6))


def test_transformer_xl_is_causal_normalised_and_remembers():
    model = transformer_xl.transformer_xl(TINY, 10)
    tokens = np.array([[1, 7, 4, 2, last] for last in range(10)], "int32")
    first = model({"tokens": tf.constant(tokens), "memory": tf.zeros((10, 2, 4, TINY.width))})
    surprise = first["surprise"].numpy()
    assert np.exp(-surprise[:, -1]).sum() == pytest.approx(1, rel=1e-5)
    second = model({"tokens": tf.constant(tokens), "memory": first["next_memory"]})["surprise"]
    assert abs(second - surprise).numpy().max() > 1e-4
    tokens[:, 3] = 9
    changed = model({"tokens": tf.constant(tokens), "memory": tf.zeros((10, 2, 4, TINY.width))})[
        "surprise"
    ]
    np.testing.assert_allclose(changed[:, :2], surprise[:, :2], atol=1e-6)


def test_attention_depends_on_distance_and_not_on_place():
    # With keys that ignore content and one-hot values, the output is the attention itself.
    block = transformer_xl.Block(dataclasses.replace(TINY, heads=1, head_width=8))
    random, places = np.random.RandomState(0), tf.eye(8)[None]
    arguments = (
        places[:, 4:],
        places[:, :4],
        *(tf.constant(random.normal(size=s), "float32") for s in ((1, 8, 8), (2, 1, 8))),
    )
    block(*arguments)
    for layer, scale in (
        (block.query, 0),
        (block.key, 0),
        (block.value, 1),
        (block.position, 1),
        (block.mix, 1),
    ):
        layer.kernel.assign(scale * np.eye(8))
    seen = []
    block.norms[0] = lambda x: seen.append(x - places[:, 4:]) or x
    block.call(*arguments)
    by_distance = np.exp(arguments[2][0].numpy() @ arguments[3][1, 0].numpy() / 8**0.5)[::-1]
    for i, attention in enumerate(seen[0][0]):
        expected = by_distance[: 5 + i][::-1]
        np.testing.assert_allclose(
            attention, np.pad(expected / expected.sum(), (0, 3 - i)), atol=1e-6
        )


def test_base_configuration_has_its_published_size():
    model = transformer_xl.transformer_xl(
        dataclasses.replace(transformer_xl.CONFIGS["base"], layers=1), 10
    )
    block = model.layers[-1].blocks[0].count_params()
    assert 16 * block + 267_735 * 411 == pytest.approx(151e6, rel=0.005)
