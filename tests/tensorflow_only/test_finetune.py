"""The fine-tuning example, on a tiny model in a folder. `make test-hub` installs what it needs."""

import os
import re
import string

import h5py
import numpy as np
import pytest
from exports import Server, inputs_of
from helpers import assert_same
from scripts import ROOT, run

keras_hub = pytest.importorskip("keras_hub")


@pytest.fixture
def folder(tmp_path):
    """Has a tiny GPT-2 in `tiny`, and a text for it."""
    tokens = ["!", "<|endoftext|>", "Ġ", "Ċ", "th", *string.ascii_letters]
    tokenizer = keras_hub.models.GPT2Tokenizer({t: i for i, t in enumerate(tokens)}, ["t h"])
    backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 8, 16, max_sequence_length=16)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
    keras_hub.models.GPT2CausalLM(backbone, preprocessor).save_to_preset(str(tmp_path / "tiny"))
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + b"the cat sat on the mat\r\n\r\n" * 40)
    return tmp_path


def finetune(folder, name, *options):
    files = [f"--model={folder}/tiny", f"--train_file={folder}/text.txt"]
    sizes = ["--length=8", "--steps_per_epoch=5", "--learning_rate=0.03"]
    output = run("examples/finetune.py", *files, *sizes, f"--output_dir={folder}/{name}", *options)
    return load(folder / name / "model"), output.stdout


def load(path):
    return keras_hub.models.CausalLM.from_preset(str(path))


def test_it_learns_and_exports(folder):
    tuned, _ = finetune(folder, "run", f"--export_dir={folder}/served")
    line = ["the cat sat"]
    assert tuned.evaluate(line)[0] < load(folder / "tiny").evaluate(line)[0] - 0.5
    assert os.listdir(folder / "served") == ["1"]
    (name,) = inputs_of(folder / "served/1")
    (logits,) = Server(folder / "served/1")(**{name: np.array(line, object)}).values()
    np.testing.assert_allclose(logits, tuned.predict(line), atol=1e-5)


def test_lora_resumes_exactly(folder):
    unbroken, _ = finetune(folder, "unbroken", "--lora_rank=2", "--epochs=2")
    finetune(folder, "broken", "--lora_rank=2", "--epochs=1")
    resumed, output = finetune(folder, "broken", "--lora_rank=2", "--epochs=2")
    assert "Resuming at epoch 2" in output
    assert_same(resumed.weights, unbroken.weights)
    pairs = zip(resumed.weights, load(folder / "tiny").get_weights())
    changed = {new.path.split("/")[-2] for new, old in pairs if (new.numpy() != old).any()}
    assert changed == {"query", "value"}

    (folder / "text.txt").write_text("another text " * 40)
    with pytest.raises(AssertionError, match="as --train_file.*another --output_dir"):
        finetune(folder, "broken", "--lora_rank=2")


def test_a_length_beyond_the_model_is_refused(folder):
    with pytest.raises(SystemExit, match="--length=17.*at most 16"):
        pytest.importorskip("common.pretrained").windows(load(folder / "tiny"), None, 17)


def test_the_manual_resumes_a_task(folder, monkeypatch):
    page = (ROOT / "docs/finetuning.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code.replace("hf://distilbert/distilgpt2", "./tiny"), names := {})
    assert int(names["resumed"].optimizer.iterations) == 2


def test_it_learns_in_7_bytes_a_weight(folder):
    tuned, _ = finetune(folder, "run", "--dtype=bfloat16")
    # KerasHub has loaded it as float32, but the file shows what was trained.
    with h5py.File(folder / "run/model/model.weights.h5") as file:
        sizes = set()
        file.visititems(lambda _, x: sizes.add(x.dtype.itemsize) if hasattr(x, "dtype") else None)
    assert sizes == {2}
    line = ["the cat sat"]
    assert tuned.evaluate(line)[0] < load(folder / "tiny").evaluate(line)[0] - 0.5
