"""torch.load of a tokenized corpus, which the recorder must not search from end to end."""

import io
import sys

import torch


def python_calls(corpus):
    torch.save(corpus, file := io.BytesIO())
    file.seek(0)
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    torch.load(file, weights_only=False)
    sys.setprofile(None)
    return len(calls)


for row in (list(range(50)), ["word"] * 50, {"tokens": [1, 2], "text": "a"}):
    small, large = (python_calls({"rows": [row] * count}) for count in (2_000, 16_000))
    print("as many calls for a larger corpus:", large < small * 1.5)
