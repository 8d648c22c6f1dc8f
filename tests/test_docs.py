"""The docs' snippets and the deep examples run, the table of arguments is current, and links resolve."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from helpers import ALGORITHMS
from stable_baselines3.common.utils import LinearSchedule

from sb3_accelq.dqn.config import get_options

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}
SLOW_SNIPPETS = {"solvers-1", "solvers-3"}  # 500,000 and 1,000,000 env steps
(HEAD_SNIPPET,) = (code for code in SNIPPETS.values() if "(ValueHead)" in code)


def run_snippet(code):
    exec(code, namespace := {"__name__": "snippet"})
    return namespace


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_SNIPPETS else []) for name in SNIPPETS]
)
def test_snippet_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = run_snippet(SNIPPETS[name])
    if not name.startswith(("solvers-", "suite-")):
        assert namespace["model"]._n_updates > 0


def test_head_snippet_trains_on_every_learner(every_learner, request, monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: every_learner == "cuda")  # the snippet has device="auto"
    monkeypatch.setattr("sb3_accelq.dqn.policies.MAX_SMALL_MLP_WORK", 0)
    namespace = run_snippet(HEAD_SNIPPET)
    model, learner_name = namespace["model"], request.node.callspec.params["every_learner"].split()[0]
    assert type(model.learner).__name__ == f"{learner_name.title()}Learner"
    assert type(model.q_net.q_net[-1]) is namespace["AdditiveHead"]
    assert model._n_updates > 0
    expected = model.q_net(th.zeros(1, 4, device=model.device))[0].detach().cpu()
    np.testing.assert_allclose(namespace["q_values"], expected, rtol=1e-4, atol=1e-5)


def test_head_snippet_gradient_matches_autograd():
    head = run_snippet(HEAD_SNIPPET)["model"].q_net.q_net[-1]
    outputs, grad_q = th.randn(5, 3, requires_grad=True), th.randn(5, 2)
    head.decode(outputs).backward(grad_q)
    np.testing.assert_allclose(head.backpropagate(grad_q.numpy(), outputs.detach().numpy()), outputs.grad, atol=1e-6)


def run_example(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [example])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_demo_learns_acrobot(capsys, monkeypatch):
    scores = [int(score) for score in re.findall(r"return +(-\d+)", run_example("demo.py", capsys, monkeypatch))]
    assert scores[0] < -300 and scores[-1] > -150


@pytest.mark.parametrize(
    ("example", "label", "threshold"), [("drop_in.py", "Return", 300), ("tune_with_optuna.py", "Best score", 100)]
)
@pytest.mark.slow
def test_example_learns_cartpole(example, label, threshold, capsys, monkeypatch):
    """A random policy scores 22, and the maximum is 500."""
    assert int(re.search(rf"{label}: (\d+)", run_example(example, capsys, monkeypatch))[1]) > threshold


def format_default(algorithm, name):
    if name not in get_options(algorithm.config_class):
        return ""
    default = inspect.signature(algorithm).parameters[name].default
    if isinstance(default, LinearSchedule):
        return f"{default.start} to {default.end}"
    return ", ".join(f"`{key}`" for key in default) if isinstance(default, dict) else repr(default)


def format_argument_rows():
    options = {name: option for each in ALGORITHMS for name, option in get_options(each.config_class).items()}
    return [
        f"| `{name}` | {' | '.join(format_default(each, name) for each in ALGORITHMS)} | {option.description} |"
        for name, option in options.items()
    ]


def test_argument_table_matches_config():
    lines = (ROOT / "docs/arguments.md").read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if line.startswith("| `")] == format_argument_rows()


def test_links_resolve():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / link if link else page
            assert target.exists(), (page, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (page, anchor)
