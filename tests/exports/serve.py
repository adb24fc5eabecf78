"""Serves an ONNX file as a team would, with neither torch nor pbprior: serve.py MODEL IN OUT."""

import sys

sys.modules["torch"] = sys.modules["pbprior"] = None

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

TYPES = {"string": object, "float": np.float32, "double": np.float64, "uint8": np.uint8}
TYPES = {f"tensor({name})": dtype for name, dtype in TYPES.items()}
model, given, answers = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
with np.load(given) as arrays:
    feed = {
        wanted.name: arrays[wanted.name].astype(TYPES[wanted.type])
        for wanted in session.get_inputs()
    }
rows = range(len(next(iter(feed.values()))))
singly = [session.run(None, {name: v[row : row + 1] for name, v in feed.items()}) for row in rows]
found = {}
for place, (output, batch) in enumerate(
    zip(session.get_outputs(), session.run(None, feed), strict=True)
):
    both = np.array([batch, np.concatenate([row[place] for row in singly])])
    found[output.name] = both.astype(str) if both.dtype == object else both
np.savez(answers, **found)
