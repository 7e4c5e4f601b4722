"""Private PyTorch API stays in the folders that are checked for each new version of PyTorch."""

import ast
import re
from pathlib import Path

import torchops

PACKAGE = Path(torchops.__file__).parent
OPERATORS = Path(__file__).parents[2] / "csrc/ops"
PRIVATE_CXX = re.compile(
    r"<torch/csrc/|<ATen/(functorch|native)/|\bat::(\w+::)?(detail|impl|native|functorch)::"
    r"|\btorch::(autograd|dynamo)::|TORCH_VERSION"
)
PRIVATE_PYTHON = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]")


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_private_cxx_is_only_in_compat():
    users = {
        path.relative_to(OPERATORS)
        for path in OPERATORS.rglob("*.*")
        if PRIVATE_CXX.search(path.read_text())
    }
    assert users
    assert [path for path in users if path.parts[0] != "compat"] == []


def test_private_python_is_only_in_compat_and_the_integrations():
    users = {
        path.relative_to(PACKAGE)
        for path in PACKAGE.rglob("*.py")
        if any(PRIVATE_PYTHON.match(name) for name in dotted_names(path))
    }
    assert users
    assert [p for p in users if not (p.match("_compat/*") or p.match("_patching/*/*"))] == []


def test_the_package_does_not_use_unittest():
    for path in PACKAGE.rglob("*.py"):
        assert not any(name.startswith("unittest") for name in dotted_names(path)), path
