"""Imports run one way, heavy libraries load only where they are used, and classes stay small and documented."""

import ast
import subprocess
import sys
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

import sb3_accelq

PACKAGE = Path(sb3_accelq.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
MAX_METHOD_COUNT = 25
# A module or package may import only itself and those of later layers.
PACKAGE_LAYERS = [
    ["cli"],
    ["experiments", "fit_command"],
    ["zoo"],
    ["__init__"],
    ["dqn"],
    ["replay", "kernels", "lqr", "linear"],
    ["tabular"],
    ["envs"],
    ["datasets"],
    ["spaces", "fixed_point"],
    ["compilation", "momentum"],
    ["checks", "cores", "errors", "files", "interrupts", "memory"],
]
DQN_LAYERS = [
    ["algorithms", "callbacks"],
    ["fast_dqn"],
    ["offline"],
    ["persistence"],
    ["serialization", "trainer", "session", "run_state", "arguments", "buffers"],
    ["compiled_steps"],
    ["config", "defaults", "collection", "sync", "gradient_step"],
    ["augmentation", "losses", "summary"],
    ["learners"],
    ["policies"],
    ["networks"],
    ["array_ops", "divergence", "__init__"],
    ["splines"],
]


def iterate_imports():
    """Yield the importing module and the imported name, as tuples of their components."""
    for importer, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"relative import in {importer}"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((importer, tuple((prefix + alias.name).split("."))) for alias in node.names)


def iterate_definitions(scope, prefix):
    """Yield the dotted name and the node of each class, function and method outside function bodies."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield f"{prefix}.{node.name}", node
        if isinstance(node, ast.ClassDef):
            yield from iterate_definitions(node, f"{prefix}.{node.name}")
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from iterate_definitions(node, prefix)


def assert_layered(layers, parent):
    depth, ranks = len(parent), {name: rank for rank, names in enumerate(layers) for name in names}
    assert ranks.keys() == {module[depth] for module in MODULES if module[:depth] == parent}
    edges = [
        (importer, imported[1:])
        for importer, imported in iterate_imports()
        if importer[:depth] == parent and imported[: depth + 1] == ("sb3_accelq", *parent) and imported[depth + 1 :]
    ]
    assert len(edges) > 200
    init_rank = ranks["__init__"]  # of the names that the package itself exports
    assert not [
        (importer, imported)
        for importer, imported in edges
        if importer[depth] != imported[depth] and ranks[importer[depth]] >= ranks.get(imported[depth], init_rank)
    ]


def test_package_imports_are_layered():
    assert_layered(PACKAGE_LAYERS, ())


def test_dqn_imports_are_layered():
    assert_layered(DQN_LAYERS, ("dqn",))


def test_restricted_imports():
    imports = list(iterate_imports())
    assert {importer[0] for importer, imported in imports if imported[0] == "rl_zoo3"} == {"zoo"}
    assert not [importer for importer, imported in imports if imported[0] == "unittest"]
    assert not [importer for importer, imported in imports if imported[0] == "numba" and "jit" in imported[-1][:4]]


def test_solvers_import_no_heavy_library():
    code = "import sys; from sb3_accelq import TransitionDataset, linear, lqr, tabular; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"torch", "optuna", "rl_zoo3", "matplotlib", "pandas"}.intersection(loaded)


def test_classes_have_limited_method_count():
    """Overrides of the methods of SB3's DQN and ReplayBuffer don't count."""
    counts = {}
    for module, tree in MODULES.items():
        for name, node in iterate_definitions(tree, "/".join(module)):
            if isinstance(node, ast.ClassDef):
                methods = {child.name for child in node.body if isinstance(child, ast.FunctionDef)}
                for sb3_class in (DQN, ReplayBuffer):
                    if any(ast.unparse(base).endswith(sb3_class.__name__) for base in node.bases):
                        methods -= set(dir(sb3_class))
                counts[name] = len(methods)
    assert counts["dqn/fast_dqn.FastDQN"] > 0
    assert not {name: count for name, count in counts.items() if count > MAX_METHOD_COUNT}


def test_public_definitions_have_docstrings():
    """A property's setter shares its getter's docstring. A stub whose body is `...` only declares a type."""
    public = [
        (name, node)
        for module, tree in MODULES.items()
        for name, node in iterate_definitions(tree, "/".join(module))
        if "._" not in name and ast.unparse(node.body[0]) != "..."
    ]
    assert len(public) > 500
    undocumented = {name for name, _ in public} - {name for name, node in public if ast.get_docstring(node)}
    assert not undocumented
