"""Records a checkpoint of `distribute.fit`, which `test_checkpoints.py` resumes.

From the repository's root: `PYTHONPATH=.:tests python tests/data/record_distribute.py FOLDER`.
"""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tensorflow_only"))

from test_checkpoints import run_to  # noqa: E402

folder = pathlib.Path(sys.argv[1])
folder.mkdir()
run_to(2, folder)
for path in folder.iterdir():
    if not path.name.startswith("ckpt-2."):
        path.unlink()
