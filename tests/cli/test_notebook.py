"""`%%tracerec`, in a real kernel."""

import nbformat
import pytest
from harness.commands import as_json, tracerec
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

MODEL = "model = torch.nn.Linear(4, 1)"
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), 0.1)"
TRAIN = """for _ in range(6):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()  # <b>
"""


def notebook(*cells):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))


def test_cells_are_recorded_and_reported_inline(tmp_path):
    book = notebook(
        "import torch\n%load_ext tracerec",
        MODEL,
        OPTIMIZER,
        f"%%tracerec kept.zst\n{TRAIN}6 * 7",
        MODEL,
        f"%%tracerec\n{TRAIN}",
        f"%%tracerec\n{OPTIMIZER}\n{TRAIN}model(torch.ones(3))",
        "%%tracerec\n%time 1 + 1",
        "%%tracerec --help\n1",
    )
    options = {"allow_errors": True, "resources": {"metadata": {"path": tmp_path}}}
    NotebookClient(book, timeout=200, **options).execute()
    healthy, _, orphaned, failed, idle, misused = (cell.outputs for cell in book.cells[3:])
    assert "No findings in 6 steps" in healthy[0].data["text/plain"]
    assert healthy[1].data["text/plain"] == "42"
    assert as_json(tmp_path, "info", "kept.zst")["steps"] == 6

    text, page = (orphaned[0].data[form] for form in ("text/plain", "text/html"))
    assert text.startswith("error[optimizer/orphaned-parameters]")
    assert "--> cell 6, line 5" in text
    assert "5 |     optimizer.step()  # <b>" in text
    assert "cell 6, line 5" in page
    assert "&lt;b&gt;" in page

    assert "--> cell 7, line 7" in failed[0].data["text/plain"]
    assert failed[-1].ename == "RuntimeError"
    assert any("nothing was recorded" in output.get("text", "") for output in idle)
    assert "takes only the name of a file" in misused[0].text


def test_a_whole_kernel_under_tracerec_run(tmp_path):
    faulty = TRAIN.replace("optimizer.zero_grad()", "pass")
    nbformat.write(
        notebook("import torch", MODEL, OPTIMIZER, "1 / 0", faulty), tmp_path / "a.ipynb"
    )
    script = (
        "import nbclient as c, nbformat as f; c.execute(f.read('a.ipynb', 4), allow_errors=True)"
    )
    assert tracerec(tmp_path, "run", "--", "python", "-c", script).returncode == 0
    (finding,) = as_json(tmp_path, "analyze")["findings"]
    assert finding["location"] == {"file": "cell 5", "line": 4, "source": TRAIN.split("\n")[3]}
