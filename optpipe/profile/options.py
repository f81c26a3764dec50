"""Turning raw values into the fields of a dataclass, by its type hints."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from optpipe.errors import ProfileError, first_line, suggest
from optpipe.profile.tree import Entry, Value, error_at, index_entries, quote
from optpipe.rules.base import Rule

Options = TypeVar("Options")

_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    NoneType: "null",
    list: "a list",
    tuple: "a list",
    dict: "a mapping",
}
_FINITE = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass(frozen=True)
class RuleOption:
    name: str
    type_name: str
    default: Any
    """None for an option that has no default, and so must be given."""
    description: str


def rule_options(rule_class: type[Rule]) -> list[RuleOption]:
    """A rule's own options, and then those that every rule has."""
    hints = option_types(rule_class)
    common = option_types(Rule)
    options = [
        RuleOption(
            f.name, _type_name(hints[f.name]), _default(f), f.metadata.get("description", "")
        )
        for f in fields(rule_class)
        if f.init
    ]
    return sorted(options, key=lambda option: option.name in common)


def _default(field: Field[Any]) -> Any:
    if field.default_factory is not MISSING:
        return field.default_factory()
    return None if field.default is MISSING else field.default


def _type_name(hint: Any) -> str:
    """Raises TypeError if a profile cannot give a value of this type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin in (Union, UnionType):
        return " | ".join(map(_type_name, arguments))
    if origin is dict and len(arguments) == 2 and arguments[0] is str:
        return f"dict[str, {_type_name(arguments[1])}]"
    if (origin is list and arguments) or (origin is tuple and arguments[1:] == (...,)):
        return f"list[{_type_name(arguments[0])}]"
    if hint not in (bool, int, float, str, NoneType):
        raise TypeError(hint)
    return "null" if hint is NoneType else hint.__name__


def option_types(owner: type[Any]) -> dict[str, Any]:
    """The type of each field that a profile may set."""
    name = f"{owner.__module__}.{owner.__qualname__}"
    try:
        hints = get_type_hints(owner)
    except Exception as error:
        raise ProfileError(
            f"The type hints of {name} cannot be read: {first_line(error)}. Repair its package."
        ) from error
    types = {field.name: hints[field.name] for field in fields(owner) if field.init}
    for option, hint in types.items():
        try:
            _type_name(hint)
        except TypeError:
            raise ProfileError(
                f"{name}.{option} has a type that a profile cannot give: {hint}. Use bool, int, "
                "float, str, Literal, unions, list[X], tuple[X, ...] or dict[str, X]."
            ) from None
    return types


def convert(value: Value, hint: Any, subject: str) -> Any:
    """`value` as the type `hint`. `subject` names it in errors.

    Lists and mappings are taken apart here, so that an error points at the line of the item.
    """
    data = value.data
    written = data if data is None or value.spelling is None else value.spelling
    text = written.lower() if isinstance(written, str) else None
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    # Any unquoted scalar can be read as text, so that is the last resort.
    for choice in sorted(choices, key=lambda choice: choice is str):
        origin, arguments = get_origin(choice), get_args(choice)
        if origin in (list, tuple) and isinstance(data, list):
            return origin(convert(item, arguments[0], f"Each item of {subject}") for item in data)
        if origin is dict and isinstance(data, dict):
            return {
                key: convert(entry.value, arguments[1], f"{subject}[{quote(key)}]")
                for key, entry in data.items()
            }
        for word in arguments if origin is Literal else ():
            same_word = isinstance(word, str) and word.lower() == text
            if same_word or (type(word) is type(data) and word == data):
                return word
        if origin is None:
            with suppress(msgspec.ValidationError):
                scalar = written if choice is str else data
                return msgspec.convert(scalar, _FINITE if choice is float else choice)

    words = [
        str(w) for choice in choices if get_origin(choice) is Literal for w in get_args(choice)
    ]
    kinds = [_EXPECTED[k] for c in choices if (k := get_origin(c) or c) is not Literal]
    message = f"{subject} must be {' or '.join(words + kinds)}, not {value.describe()}."
    if words and isinstance(value.data, str):
        nearest = suggest(value.data, words)
        message += f" {nearest}" if nearest.endswith("?") else ""
    elif str in choices and value.data is None:
        message += " For empty text, write ''."
    raise value.error(message)


def known_entries(value: Value, names: Iterable[str], subject: str) -> dict[str, Entry]:
    """A mapping's entries under their proper names, which they may spell in any letter case."""
    if value.data is None:
        return {}
    by_lowercase = {name.lower(): name for name in names}
    if not isinstance(value.data, dict):
        raise value.error(
            f"{subject} takes `key: value` pairs, not {value.describe()}. "
            f"Its keys are {', '.join(by_lowercase.values())}."
        )
    entries = index_entries(value.data.values(), ignore_case=True)
    for key, entry in entries.items():
        if key not in by_lowercase:
            advice = suggest(key, by_lowercase.values())
            raise entry.error(f"{subject} has no key {quote(entry.key)}. {advice}")
    return {by_lowercase[key]: entry for key, entry in entries.items()}


def build(owner: type[Options], entries: dict[str, Entry], subject: str, place: str) -> Options:
    """An instance of the dataclass `owner`, whose own checks are reported at a line too."""
    types = option_types(owner)
    values = {key: convert(e.value, types[key], f"{subject}.{key}") for key, e in entries.items()}
    for field in fields(owner):  # type: ignore[arg-type]
        has_default = field.default is not MISSING or field.default_factory is not MISSING
        if field.init and not has_default and field.name not in values:
            raise error_at(place, f"{subject} needs a value for '{field.name}'.")
    try:
        return owner(**values)
    except Exception as error:
        reason = first_line(error)
        blamed = min((key for key in entries if key in reason), key=reason.index, default=None)
        stop = "" if reason.endswith((".", "?")) else "."
        where = entries[blamed].place if blamed else place
        raise error_at(where, f"{subject}: {reason}{stop}") from error


def rule_summary(rule: type[Rule]) -> str:
    """The first paragraph of a rule's manual, on one line."""
    return " ".join((inspect.getdoc(rule) or "").partition("\n\n")[0].split())
