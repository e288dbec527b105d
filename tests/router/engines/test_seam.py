"""What differs between engines belongs in their profiles, so no other source may tell them apart by name."""

import ast
from pathlib import Path

import pytest

from kvrouter.router.engines.registry import profiles

ROOT = Path(__file__).parents[3]
# The profiles themselves, and the code that sets up simulated engines.
EXEMPT = ("router/engines/", "router/virtual/", "router/cli/simulate.py", "router/cli/demo.py")


def deciding_parts(node):
    """The expressions by which this node compares, or looks something up."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Dict():
            return [key for key in node.keys if key]
        case ast.Subscript():
            return [node.slice]
        case ast.MatchValue():
            return [node.value]
        case ast.Call(func=ast.Attribute(attr="get" | "startswith") | ast.Name(id="profile_of")):
            return node.args[:1]
    return []


def names_an_engine(part):
    if isinstance(part, ast.Tuple | ast.List | ast.Set):
        return any(map(names_an_engine, part.elts))
    if isinstance(part, ast.Attribute):
        return part.attr == "DEFAULT_KIND"
    if isinstance(part, ast.Name):
        return part.id == "DEFAULT_KIND"
    names = {name for each in profiles().values() for name in (each.kind, each.display_name)}
    return isinstance(part, ast.Constant) and part.value in names


def offending_lines(source):
    parts = (part for node in ast.walk(ast.parse(source)) for part in deciding_parts(node))
    return sorted(part.lineno for part in parts if names_an_engine(part))


@pytest.mark.parametrize(
    "source",
    [
        "worker.facts.kind == 'vllm'",
        "kind not in ('sglang', 'other')",
        "'vllm' in pool.workers",
        "kind == DEFAULT_KIND",
        "RULES = {'sglang': rules}",
        "prompts['vllm']",
        "prompts.get('vllm')",
        "worker.engine is profile_of('sglang')",
        "worker.engine.display_name == 'vLLM'",
        "match kind:\n  case 'vllm': pass",
    ],
)
def test_each_way_of_naming_an_engine_is_noticed(source):
    assert offending_lines(source)


def test_no_source_outside_the_engines_package_branches_on_an_engine():
    paths = [path for top in ("events", "state", "router") for path in (ROOT / top).rglob("*.py")]
    sources = {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}
    assert "router/health/monitor.py" in sources
    found = [
        f"{name}:{line}"
        for name, source in sources.items()
        if not name.startswith(EXEMPT)
        for line in offending_lines(source)
    ]
    assert found == []
