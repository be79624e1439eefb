import ast
from collections import defaultdict

from tests.docs.pages import ROOT

DEFINITIONS = ast.FunctionDef, ast.ClassDef


def test_every_public_definition_has_a_docstring_or_inherits_one():
    modules = {path: ast.parse(path.read_text()) for path in (ROOT / "bodhi_exp").rglob("*.py")}
    classes = defaultdict(list)
    for node in (node for tree in modules.values() for node in tree.body if isinstance(node, ast.ClassDef)):
        classes[node.name].append(node)

    def explains(owner, name):
        own = any(getattr(n, "name", "") == name and ast.get_docstring(n) for n in owner.body)
        bases = (ast.unparse(base).partition("[")[0] for base in owner.bases)
        return own or any(explains(b, name) for base in bases for b in classes[base] if b is not owner)

    def public(owner):
        return [node for node in owner.body if isinstance(node, DEFINITIONS) and node.name[0] != "_"]

    missing = [str(path) for path, tree in modules.items() if not ast.get_docstring(tree)]
    for path, tree in modules.items():
        for node in public(tree):
            missing += [f"{path}: {node.name}"] * (not ast.get_docstring(node))
            methods = public(node) if isinstance(node, ast.ClassDef) else []
            missing += [f"{path}: {node.name}.{m.name}" for m in methods if not explains(node, m.name)]
    assert not missing
