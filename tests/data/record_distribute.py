"""Records a checkpoint of `distribute.fit`, which `test_checkpoints.py` resumes.

From the repository's root: `PYTHONPATH=.:tests python tests/data/record_distribute.py FOLDER`.
"""

import contextlib
import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tensorflow_only"))

from test_checkpoints import run_to  # noqa: E402
from test_preemption import Preempt  # noqa: E402

folder = pathlib.Path(sys.argv[1])
folder.mkdir()
with contextlib.suppress(SystemExit):
    run_to(4, folder, callbacks=[Preempt(7)])
for path in folder.iterdir():
    if not path.name.startswith("ckpt-2-1."):
        path.unlink()
