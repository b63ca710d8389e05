"""Private APIs of torch, `transformers` and Ray are used in one module for each library.

The source has no types at run time, so the library of an attribute is unknown. An attribute whose
name begins with an underscore counts as a library's unless our own source defines that name.
"""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INTERNALS = {
    "strategies/torch_internals.py": {"torch", "torchao"},
    "strategies/transformers_internals.py": {"transformers", "peft"},
    "orchestrator/cluster/ray_internals.py": {"ray"},
}
LIBRARIES = set().union(*INTERNALS.values())
STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_exit"}
STANDARD_LIBRARY |= {"_current_frames"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(tree):
    """Yields the names of the module's functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.Attribute(ctx=ast.Store()) if is_self(node.value):
                yield node.attr


def private_imports(tree, libraries):
    """Yields (line, dotted name) for each private module or name imported from the libraries."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                library, *parts = f"{prefix}{alias.name}".split(".")
                if library in libraries and any(map(is_private, parts)):
                    yield node.lineno, f"{prefix}{alias.name}"


def private_attributes(tree, our_names):
    """Yields (line, name) for each private attribute that does not belong to our own code."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(
                func=ast.Name("getattr" | "hasattr" | "setattr" | "delattr"),
                args=[owner, ast.Constant(str(name)), *_],
            ):
                pass
            case _:
                continue
        if is_private(name):
            is_on_library = ast.unparse(owner).partition(".")[0] in LIBRARIES
            if is_on_library or name not in our_names | STANDARD_LIBRARY:
                yield node.lineno, name


def test_private_apis_are_used_only_in_the_internals_modules():
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
        for package in ("orchestrator", "strategies")
        for path in (ROOT / package).rglob("*.py")
    }
    assert INTERNALS.keys() <= trees.keys()
    our_names = {name for tree in trees.values() for name in defined_names(tree)}
    violations = []
    for path, tree in trees.items():
        uses = list(private_imports(tree, LIBRARIES - INTERNALS.get(path, set())))
        if path not in INTERNALS:
            uses += private_attributes(tree, our_names)
        violations += [f"{path}:{line}: {name}" for line, name in uses]
    assert not violations, f"Move these uses into one of {list(INTERNALS)}"


@pytest.mark.parametrize(
    ("source", "is_violation"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_leaves", True),
        ("from ray import _private", True),
        ("torch._foreach_add_(a, b)", True),
        ("torch.distributed._ours", True),
        ("model.config._attn_implementation = name", True),
        ("getattr(module, '_can_record_outputs', None)", True),
        ("self._modules.clear()", True),
        ("from torch import nn, __version__", False),
        ("other._ours", False),
        ("coordinate._replace(pp=0)", False),
    ],
)
def test_the_search_tells_private_uses_from_public_ones(source, is_violation):
    tree = ast.parse(source)
    uses = [*private_imports(tree, LIBRARIES), *private_attributes(tree, {"_ours"})]
    assert bool(uses) == is_violation
