"""Builds the grammars for a JSON answer and for a block of tool calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from relufy.engine.grammar.document import Document
from relufy.engine.grammar.rules import Expression, Object, Rules
from relufy.engine.grammar.schema import add_schema
from relufy.engine.grammar.syntax import JSON, Delimited, Syntax, Xml, literal, quoted
from relufy.errors import UserError
from relufy.models.tokenizer.call_arguments import ParameterTypes, XmlArguments
from relufy.models.tokenizer.call_format import CallFormat
from relufy.models.tokenizer.markup import SPACE, flexible_pattern

_LABEL = r'/"[a-zA-Z0-9_-]{1,40}"/'
_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any] | None
    strict: bool = False  # If False, schema keywords that cannot be enforced are ignored.


class CallGrammar(NamedTuple):
    lark: str
    types: dict[str, ParameterTypes]  # By function, if its arguments are XML.


def answer_grammar(schema: Any) -> str:
    rules = Rules()
    return rules.lark(add_schema(rules, Document(schema)))


def call_grammar(form: CallFormat, functions: Sequence[Function], parallel: bool) -> CallGrammar:
    rules, syntaxes = Rules(), {function.name: _syntax_of(form) for function in functions}
    arguments = {function.name: _add_arguments(rules, function, syntaxes[function.name]) for function in functions}
    live, call = rules.live(), rules.add()
    for function in functions:
        if (rule := arguments[function.name]) not in live:
            if function.strict:
                raise UserError(f"The function '{function.name}' has parameters that no arguments fit.")
            rule = add_schema(rules, Document(_OBJECT), syntax=syntaxes[function.name])
        rules.extend(call, _call(rules, form, function, rule))
    head = rules.terminal(f"/{form.head_pattern}{SPACE}/") if form.head.strip() else ""
    tail = rules.terminal(f"/{SPACE}{flexible_pattern(form.tail)}/") if form.tail.strip() else ""
    separator = rules.terminal(f"/{SPACE}{form.separator}{SPACE}/") if parallel and form.separator else ""
    more = f"({separator} {call})*" if separator else ""
    start = rules.add(Expression(f"{head} {call} {more} {tail}", list(filter(None, [head, call, separator, tail]))))
    return CallGrammar(
        rules.lark(start), {name: each.types for name, each in syntaxes.items() if isinstance(each, Xml)}
    )


def _syntax_of(form: CallFormat) -> Syntax:
    if not form.arguments:
        return JSON
    return Xml(form.arguments) if isinstance(form.arguments, XmlArguments) else Delimited(form.arguments)


def _add_arguments(rules: Rules, function: Function, syntax: Syntax) -> str:
    try:
        document = Document(function.parameters or _NO_ARGUMENTS, lenient=not function.strict)
        return add_schema(rules, document, _OBJECT, syntax=syntax)
    except UserError as error:
        raise UserError(f"In the function '{function.name}': {error}") from error


def _call(rules: Rules, form: CallFormat, function: Function, arguments: str) -> Expression | Object:
    if not form.keys:
        name = rules.terminal(f"{literal(function.name)} /{form.middle_pattern}/")
        return Expression(f"{name} {arguments}", [name, arguments])
    name_key, arguments_key = form.keys
    # Llama 3 may add a "type" key that its template lacks, and models omit the arguments of a function that takes none.
    labels = dict.fromkeys(form.labels, rules.terminal(_LABEL))
    if form.bare:
        labels["type"] = rules.shared(literal('"function"'))
    has_parameters = any(value for key, value in (function.parameters or {}).items() if key != "type")
    members = {name_key: rules.shared(literal(quoted(function.name))), arguments_key: arguments}
    return Object(labels | members, form.keys if has_parameters else [name_key])
