"""The demo, and every example in the README, the docs and the notebooks."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import reference
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::hooklib.HooklibWarning")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page):
    exec(compile(examples(page), page.name, "exec"), {"__name__": "example"})


def test_the_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "Run make reference."


def test_the_demo(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # its threads would wait for a core that another test has
    command = [sys.executable, "-m", "hooklib.demo"]
    output = subprocess.run([*command, "--plot", "demo.png"], capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    at = r"epoch \d+  step \d+"
    assert re.search(rf"{at}  ReduceLROnPlateau  lr .*{at}  EarlyStopping  stop", output, re.DOTALL)
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
    assert "--epochs" in subprocess.run([*command, "--help"], capture_output=True, text=True, check=True).stdout


def executed(notebook, monkeypatch, **options):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return NotebookClient(notebook, **options).execute().cells


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_without_warnings_and_is_stored_with_its_outputs(path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert notebook.cells[-1].outputs
    outputs = [output for cell in executed(notebook, monkeypatch) for output in cell.get("outputs", ())]
    assert not [output.text for output in outputs if output.get("name") == "stderr" and "Warning" in output.text]


def test_in_a_kernel_views_update_in_place_and_an_interrupted_fit_goes_on(monkeypatch):
    set_up = f"""if True:
        import os, signal, sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from kit import *
        interrupt = at_batch(6, lambda: os.kill(os.getpid(), signal.SIGINT))
        (unbroken := trainer()).fit(batches(), max_epochs=3)
        fitted = trainer(interrupt, hl.LivePlot(interval=0), hl.ProgressBar(0), checkpoint_dir="run")
    """
    fit, check = "_ = fitted.fit(batches(), max_epochs=3)", "print(fitted.history == unbroken.history)"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [set_up, fit, fit, check])))
    _, interrupted, resumed, checked = executed(notebook, monkeypatch, allow_errors=True)
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert [sorted(output.data) for output in resumed.outputs] == [
        ["text/html", "text/plain"],
        ["image/png", "text/plain"],
    ]
    assert "12/12" in resumed.outputs[0].data["text/html"]
    assert checked.outputs[0].text == "True\n"


def test_in_a_kernel_a_set_up_cell_runs_twice_and_an_interrupted_loop_cell_goes_on(monkeypatch):
    first = f"""if True:
        import os, signal, sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from kit import *
        data, interrupts = loader(shuffle=True), [6]
        (unbroken := trainer(model=mlp(dropout=0.3))).fit(data, max_epochs=3)
    """
    set_up = """if True:
        optimizer = sgd(model := mlp(dropout=0.3))
        run = hl.attach([], model=model, optimizer=optimizer, checkpoint_dir="run")
    """
    loop = """with run:
        for epoch in run.epochs(3):
            for inputs, targets in run.batches(data):
                if run.step in interrupts:
                    os.kill(os.getpid(), signal.SIGINT)
                optimizer.zero_grad()
                run.loss(cross_entropy(model(inputs), targets)).backward()
                optimizer.step()
    """
    sources = [first, set_up, set_up, loop, "torch.rand(3)", loop, "same_weights(model, unbroken.model)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    cells = executed(notebook, monkeypatch, allow_errors=True)
    errors = [[output.ename for output in cell.outputs if "ename" in output] for cell in cells]
    assert errors == [[], [], [], ["KeyboardInterrupt"], [], [], []]
