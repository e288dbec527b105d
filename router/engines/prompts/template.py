"""A model's Jinja chat template, rendered with the settings that Transformers uses, in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LATE_TEXT = "a late instruction"


class _GenerationTag(Extension):
    """Templates mark assistant text for training with {% generation %}. It changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which would change the tokens.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], sorts_tools: bool = False) -> None:
        self._sorts_tools = sorts_tools
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        self._template = environment.from_string(source)
        # Each rendering copies the globals, which is slow for the ChainMap that Jinja makes of them.
        self._template.globals = dict(self._template.globals)
        self.knows_developer_role = "'developer'" in source or '"developer"' in source
        self.mentions_media = any(word in source for word in ("image", "audio", "video", "vision"))
        late_system = _render_late_system(source)
        self.accepts_late_system = late_system is not None
        """A system message after the first turn raises no error."""
        self.prints_late_system = _LATE_TEXT in (late_system or "")

        tree = environment.parse(source)
        self.content_loops = {
            owner for loop in tree.find_all(nodes.For) if (owner := _content_owner(loop.iter))
        }
        """The variables whose `content` is looped over. From these, an engine infers that it takes parts."""
        self.loops_over_passed_content = _loops_over_passed_content(tree)
        self.variables = {name.name for name in tree.find_all(nodes.Name)}
        self.keys_read = {each.attr for each in tree.find_all(nodes.Getattr)} | {
            each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str)
        }

    def render(self, variables: dict[str, Any]) -> str:
        if self._sorts_tools and variables.get("tools"):
            variables = {**variables, "tools": json.loads(json.dumps(variables["tools"], sort_keys=True))}
        context = self._template.new_context(variables)
        try:
            return "".join(self._template.root_render_func(context))
        finally:
            # A macro and its context form a cycle, which would hold the request until garbage collection.
            for value in context.vars.values():
                if isinstance(value, Macro):
                    vars(value).clear()


def _render_late_system(source: str) -> str | None:
    """The engines run this test in plain Jinja, so a template that needs `bos_token` fails it too."""
    turns = [("system", "a"), ("user", "b"), ("system", _LATE_TEXT), ("user", "c")]
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    try:
        return plain.from_string(source).render(
            messages=[{"role": role, "content": text} for role, text in turns], add_generation_prompt=False
        )
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None


def _unwrapped(expression: nodes.Node) -> nodes.Node:
    """What remains of an expression without its filters, tests and slices."""
    while True:
        is_slice = isinstance(expression, nodes.Getitem) and isinstance(expression.arg, nodes.Slice)
        if not (is_slice or isinstance(expression, nodes.Filter | nodes.Test)):
            return expression
        expression = getattr(expression, "node", None) or nodes.Const(None)


def _content_owner(expression: nodes.Node) -> str | None:
    """`name` if the expression is `name.content` or `name["content"]`."""
    match _unwrapped(expression):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name
    return None


def _loops_over_passed_content(tree: nodes.Template) -> bool:
    """Whether content is looped over under another name: a macro's parameter, or a variable `content`."""

    def looped(scope: nodes.Node) -> list[str]:
        return [loop.iter.name for loop in scope.find_all(nodes.For) if isinstance(loop.iter, nodes.Name)]

    macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and (macro := macros.get(call.node.name)):
            passed = {parameter.name: value for parameter, value in zip(macro.args, call.args, strict=False)}
            passed |= {keyword.key: keyword.value for keyword in call.kwargs}
            if any(name in passed and _content_owner(passed[name]) for name in looped(macro)):
                return True
    return looped(tree).count("content") > sum(looped(macro).count("content") for macro in macros.values())
