"""Copies some definitions, and all of relufy that they use, into one module that does not import relufy."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

_IMPLICIT_METHODS = {"forward", "from_pretrained"}  # Libraries call them.


class _Module(NamedTuple):
    lines: list[str]
    definitions: dict[str, ast.stmt]  # By the name that each binds.
    origins: dict[str, str]  # The relufy module that each imported name comes from.
    imports: dict[str, str]  # The statement that imports each other name.


def bundle(roots: Iterable[Any], code: str) -> str:
    """Return the source of the classes and functions in `roots`, followed by `code`. Unused methods are left out."""
    wanted = {(each.__module__, each.__name__) for each in roots}
    attributes, size = _IMPLICIT_METHODS | _attributes(ast.parse(code)), 0
    while size < (size := len(wanted) + len(attributes)):
        for module, name in list(wanted):
            for node in _used_parts(_read(module).definitions[name], attributes):
                attributes |= _attributes(node)
                wanted |= {found for each in _names(node) if (found := _resolve(module, each))}
    if len({name for _, name in wanted}) < len(wanted):
        raise AssertionError(f"Two modules define the same name: {sorted(wanted, key=lambda each: each[1])}")
    imports, texts = set[str](), []
    for module in _in_import_order(sorted({module for module, _ in wanted})):
        source = _read(module)
        for node in dict.fromkeys(node for name, node in source.definitions.items() if (module, name) in wanted):
            names = {name for part in _used_parts(node, attributes) for name in _names(part)}
            imports |= {source.imports[name] for name in names & source.imports.keys()}
            texts.append(_text(source.lines, node, attributes))
    return "\n\n\n".join(["\n".join(sorted(imports)), *texts, code])


@cache
def _read(name: str) -> _Module:
    source = inspect.getsource(import_module(name))
    module = _Module(source.splitlines(), {}, {}, {})
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("relufy"):
            module.origins.update({each.name: str(node.module) for each in node.names})
        elif isinstance(node, ast.ImportFrom):
            module.imports.update({each.name: f"from {node.module} import {each.name}" for each in node.names})
        elif isinstance(node, ast.Import):
            module.imports.update({each.name: f"import {each.name}" for each in node.names})
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            module.definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            module.definitions.update({name: node for target in targets for name in _names(target)})
    return module


def _resolve(module: str, name: str) -> tuple[str, str] | None:
    source = _read(module)
    if name in source.origins:
        return _resolve(source.origins[name], name)
    return (module, name) if name in source.definitions else None


def _in_import_order(modules: list[str]) -> list[str]:
    ordered = dict[str, None]()

    def visit(module: str) -> None:
        if module in modules and module not in ordered:
            for each in _read(module).origins.values():
                visit(each)
            ordered[module] = None

    for module in modules:
        visit(module)
    return list(ordered)


def _unused_methods(node: ast.stmt, attributes: set[str]) -> list[ast.FunctionDef]:
    methods = (
        [each for each in node.body if isinstance(each, ast.FunctionDef)] if isinstance(node, ast.ClassDef) else []
    )
    return [each for each in methods if each.name not in attributes and not each.name.startswith("__")]


def _used_parts(node: ast.stmt, attributes: set[str]) -> Iterator[ast.AST]:
    unused = _unused_methods(node, attributes)
    return (each for each in ast.iter_child_nodes(node) if each not in unused)


def _text(lines: list[str], node: ast.stmt, attributes: set[str]) -> str:
    spans = map(_span, _unused_methods(node, attributes))
    # Each method goes with the blank line before it.
    dropped = {at for span in spans for at in range(span.start - 1, span.stop)}
    return "\n".join(lines[at] for at in _span(node) if at not in dropped)


def _span(node: ast.stmt) -> range:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first - 1, node.end_lineno or first)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _attributes(node: ast.AST) -> set[str]:
    return {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
