"""Checking a profile's keys and rules, and merging it with the profiles that it extends."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from optpipe import settings
from optpipe.errors import ProfileError, a_type
from optpipe.manifest import MANIFEST, find_manifest
from optpipe.profile.options import build, convert, known_entries, option_types
from optpipe.profile.resolved import ALLOWANCES, FORMAT_VERSION, Profile, Tolerance
from optpipe.profile.sources import existing_path, find_profile, shipped_profiles
from optpipe.profile.tree import Entry, Value, error_at, quote, read_dict, read_file
from optpipe.rules.base import Rule
from optpipe.rules.registry import plan, rule_class
from optpipe.runtime.shapes import Shapes

ProfileSource = str | os.PathLike[str] | Mapping[str, Any] | Profile

MAX_EXTENDS = 16
KEYS = {
    "version": f"The format's version, {FORMAT_VERSION}. A newer one is refused.",
    "description": "Text for listings.",
    "extends": "A shipped name, or a path relative to this file.",
    "model": "What `--model` takes, which wins. A relative path is sought beside the file first.",
    "dtype": "`auto`, `float32`, `float16` or `bfloat16`. Like `model`, it acts only in loading.",
    "rules": "A list, in any order. Each item is a rule's name, or a name with options.",
    "shapes": "The ranges of sizes that one compiled graph serves.",
    "tolerance": "The limits that `diff` applies.",
}
_DTYPE = Literal["auto", "float32", "float16", "bfloat16"]


def load_profile(source: ProfileSource | None = None) -> Profile:
    """Read a shipped name, a file, an export or a dict; by default `OPTPIPE_PROFILE`, or auto.

    `auto`, `auto.yaml` and `AUTO.YML` all name the shipped profile, unless a file has exactly that
    name. Every key is optional, and keys, rules and options may be in any letter case. Put patterns
    and Windows paths in single quotes. Anchors and aliases work; tags, merge keys and duplicate
    keys are refused. A mistake is reported with its file and line, before any model is loaded.

    Under `extends`, rules merge by name, and each option replaces the parent's whole, even a list.
    Listing a rule that the parent disabled enables it again. Limits merge by key, and `null`
    restores a default. A file that states any limit does not inherit `nudge` or `full_length`.
    """
    if isinstance(source, Profile):
        return source
    draft = _Draft()
    if isinstance(source, Mapping):
        draft.add(read_dict(source), Path(), ())
        return draft.finish("custom", "profile")
    if source is None:
        path = find_profile(settings.default_profile(), Path(), "OPTPIPE_PROFILE")
    elif isinstance(source, str | os.PathLike):
        written = os.fsdecode(source)
        folder = None if written in shipped_profiles() else existing_path(written, Path())
        if folder and (folder / MANIFEST).is_file() and (manifest := find_manifest(folder)):
            return replace(load_profile(manifest.profile), name=manifest.profile_name)
        path = find_profile(written, Path())
    else:
        raise ProfileError(
            f"A profile is a name, a path or a dict, not {a_type(source)}. "
            "To list rules, pass {'rules': [...]}."
        )
    draft.add(read_file(path), path.parent, (path,))
    return draft.finish(path.stem, str(path))


@dataclass(frozen=True)
class _ListedRule:
    rule_class: type[Rule]
    place: str
    options: dict[str, Entry]


@dataclass
class _Draft:
    """Profiles laid over one another, parents first."""

    texts: dict[str, Any] = field(default_factory=dict)
    rules: dict[str, _ListedRule] = field(default_factory=dict)
    limits: dict[str, Entry] = field(default_factory=dict)
    ranges: dict[str, Entry] = field(default_factory=dict)

    def add(self, root: Value, folder: Path, chain: tuple[Path, ...]) -> None:
        """`chain` holds the files whose `extends` led here, and this one."""
        if isinstance(root.data, dict):
            _check_version(root.data.values())
            _check_stray_options(root.data.values())
        entries = known_entries(root, KEYS, "A profile")
        given = {key: entry.value for key, entry in entries.items() if entry.value.data is not None}
        if "extends" in given:
            parent = _find_parent(given["extends"], folder, chain)
            self.add(read_file(parent), parent.parent, (*chain, parent))
        if "description" in given:
            self.texts["description"] = convert(given["description"], str, "description").strip()
        if "model" in entries:
            self.texts["model"] = _model(entries["model"].value, folder)
        if "dtype" in given:
            self.texts["dtype"] = convert(given["dtype"], _DTYPE, "dtype")
        if "tolerance" in given:
            own = known_entries(given["tolerance"], option_types(Tolerance), "tolerance")
            dropped = ALLOWANCES if own else ()
            self.limits = {k: entry for k, entry in self.limits.items() if k not in dropped} | own
        if "shapes" in given:
            self.ranges |= known_entries(given["shapes"], option_types(Shapes), "shapes")
        if "rules" in given:
            for name, listed in _listed_rules(given["rules"]).items():
                inherited = self.rules[name].options if name in self.rules else {}
                # To list a rule that a parent disabled is to ask for it.
                kept = {key: entry for key, entry in inherited.items() if key != "enabled"}
                self.rules[name] = replace(listed, options=kept | listed.options)

    def finish(self, name: str, place: str) -> Profile:
        tolerance = build(Tolerance, self.limits, "tolerance", place)
        shapes = build(Shapes, self.ranges, "shapes", place)
        rules = [build(r.rule_class, r.options, key, r.place) for key, r in self.rules.items()]
        try:
            plan(rules)
        except ProfileError as error:
            blamed = self.rules.get(str(error).partition(" ")[0])
            raise error_at(blamed.place if blamed else place, str(error)) from None
        enabled = tuple(rule for rule in rules if rule.enabled)
        return Profile(name, rules=enabled, tolerance=tolerance, shapes=shapes, **self.texts)


def _check_version(entries: Iterable[Entry]) -> None:
    """This comes first, because a newer format's keys would look like mistakes."""
    for entry in (entry for entry in entries if entry.key.lower() == "version"):
        version = convert(entry.value, int, "version")
        if version > FORMAT_VERSION:
            raise entry.error(
                f"The profile has version {version}, and this optpipe reads version "
                f"{FORMAT_VERSION}. Upgrade optpipe."
            )
        if version < FORMAT_VERSION:
            raise entry.error(f"There is no version {version}. Write `version: {FORMAT_VERSION}`.")


def _check_stray_options(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.key.lower() in option_types(Tolerance):
            raise entry.error(f"{quote(entry.key)} belongs under `tolerance:`. Indent it there.")
        if entry.key.lower() in option_types(Rule):
            raise entry.error(f"{quote(entry.key)} belongs under a rule's name. Indent it there.")


def _find_parent(extends: Value, folder: Path, chain: tuple[Path, ...]) -> Path:
    parent = find_profile(convert(extends, str, "extends"), folder, extends.place)
    if parent.resolve() in [path.resolve() for path in chain]:
        loop = " -> ".join(path.name for path in (*chain, parent))
        raise extends.error(
            f"`extends` goes round in a loop: {loop}. Remove one; "
            "to extend a shipped profile, write its name without .yaml."
        )
    if len(chain) >= MAX_EXTENDS:
        raise extends.error(f"`extends` joins more than {MAX_EXTENDS} files. Merge some of them.")
    return parent


def _model(value: Value, folder: Path) -> str | None:
    model = convert(value, str | None, "model")
    if model is None:
        return None
    if not model.strip():
        raise value.error("model is empty. Name a model, or remove the key.")
    beside = existing_path(model, folder)
    return str(beside.resolve()) if beside else model


def _listed_rules(rules: Value) -> dict[str, _ListedRule]:
    if not isinstance(rules.data, list):
        raise rules.error(
            f"rules must be a list, not {rules.describe()}. "
            "Put each rule on a line of its own, after a dash and a space."
        )
    listed: dict[str, _ListedRule] = {}
    for item in rules.data:
        entry = _name_and_options(item)
        try:
            found = rule_class(entry.key[:200])
            names = option_types(found)
        except ProfileError as error:
            raise entry.error(str(error)) from error.__cause__
        if found.name in listed:
            raise entry.error(
                f"{found.name} is already listed at {listed[found.name].place}. List it once."
            )
        options = known_entries(_spelt_out(entry, found), names, found.name)
        listed[found.name] = _ListedRule(found, entry.place, options)
    return listed


def _spelt_out(entry: Entry, rule: type[Rule]) -> Value:
    """A rule's options as a mapping, even if the profile used its shorthand."""
    value = entry.value
    if rule.shorthand is None or value.data is None or isinstance(value.data, dict):
        return value
    return Value({rule.shorthand: Entry(rule.shorthand, entry.place, value)}, value.place)


def _name_and_options(item: Value) -> Entry:
    if isinstance(item.data, str):
        return Entry(item.data, item.place, Value(None, item.place))
    if not isinstance(item.data, dict) or not item.data:
        raise item.error(f"A rule is a name, or a name with options, not {item.describe()}.")
    first, *others = item.data.values()
    if others:
        raise others[0].error(
            f"{quote(others[0].key)} is level with {quote(first.key)}. If it is an option, indent "
            "it further than the rule's name; if it is a rule, give it a dash of its own."
        )
    return first
