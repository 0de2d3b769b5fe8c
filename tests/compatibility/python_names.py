"""Fails if a Python name in a release's docs is gone, or refuses a call that it used to take.

Usage: python_names.py RELEASE_TREE PRESENT_TREE

Both packages are walked from their public import paths, and through what those return, so it does
not matter which private module defines a name.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
from griffe import ParameterKind
from user_docs import UserDocs, words

# Docs show these as syntax, and never by name.
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
BY_POSITION = {ParameterKind.positional_only, ParameterKind.positional_or_keyword}
BY_NAME = {ParameterKind.keyword_only, ParameterKind.positional_or_keyword}
VARIADIC = {ParameterKind.var_positional, ParameterKind.var_keyword}


class Comparison:
    def __init__(self, docs: UserDocs):
        spans = docs.spans()
        code = "\n".join(spans + docs.python_programs())
        self.words = words([code])
        self.attributes = set(re.findall(r"\.(\w+)", code))
        self.attributes |= set(re.findall(r"^(\w+)(?:$|\()", "\n".join(spans), re.MULTILINE))
        # `torch.Generator()` says nothing of the constructor of ours.
        self.called = set(re.findall(r"(?<![\w.])(?:seedbank[\w.]*\.)?(\w+)\(", code))
        self.compared: set[tuple[str, str]] = set()

    def breakages(self, path: str, old, new) -> Iterator[str]:
        if (old.canonical_path, new.canonical_path) in self.compared:
            return
        self.compared.add((old.canonical_path, new.canonical_path))
        if kind(old) != kind(new):
            yield f"{path} has changed from {kind(old)} to {kind(new)}"
        elif old.is_module or old.is_class:
            yield from self.of_members(path, old, new)
        else:
            if old.is_function and new.is_function:
                yield from self.of_parameters(path, old.parameters, new.parameters)
            yield from self.of_results(path, old, new)

    def of_members(self, path: str, old, new) -> Iterator[str]:
        for name, member in old.all_members.items():
            if not self.is_shown(old, name, member):
                continue
            if name not in new.all_members or (new.is_module and not new[name].is_public):
                yield f"{path}.{name} is gone"
            else:
                yield from self.breakages(f"{path}.{name}", member, new.all_members[name])
        if old.is_class:
            for base in sorted((base_names(old) - base_names(new)) & self.words):
                yield f"{path} is no longer a {base}"

    def is_shown(self, owner, name: str, member) -> bool:
        if owner.is_module:
            return member.is_public and name in self.words
        if name == "__init__":
            return owner.name in self.called
        return name in PROTOCOLS or (name in self.attributes and not name.startswith("_"))

    def of_parameters(self, path: str, old, new) -> Iterator[str]:
        new_kinds = {it.kind for it in new}
        for it in old:
            if it.kind in VARIADIC and it.kind not in new_kinds:
                yield f"{path} no longer takes {it.kind.value} arguments"
            is_shown = it.name in self.words and it.name != "self"
            if it.kind in BY_NAME and is_shown and not takes_keyword(new, it.name):
                yield f"{path} no longer takes {it.name}="
            elif it.kind in BY_POSITION and (is_shown or it.required):
                place = positions(old).index(it.name)
                if not takes_in_place(new, it.name, place):
                    yield f"{path} no longer takes {it.name} as argument {place}"
        in_its_place = dict(zip(positions(new), positions(old)))
        for it in new:
            before = it.name if it.name in old else in_its_place.get(it.name)
            if it.required and it.kind not in VARIADIC and not (before and old[before].required):
                yield f"{path} now requires {it.name}"

    def of_results(self, path: str, old, new) -> Iterator[str]:
        old_classes, new_classes = result_classes(old), result_classes(new)
        for index, result in enumerate(old_classes):
            if same_name := [it for it in new_classes if it.name == result.name]:
                yield from self.breakages(f"{path} -> {result.name}", result, same_name[0])
            elif index < len(new_classes):
                yield from self.breakages(f"{path} -> {result.name}", result, new_classes[index])
            else:
                yield f"{path} no longer gives a {result.name}"


def positions(parameters) -> list[str]:
    return [it.name for it in parameters if it.kind in BY_POSITION]


def takes_keyword(parameters, name: str) -> bool:
    return any(
        it.kind is ParameterKind.var_keyword or (it.name == name and it.kind in BY_NAME)
        for it in parameters
    )


def takes_in_place(parameters, name: str, place: int) -> bool:
    """It may have been renamed, which only a caller that names it would notice."""
    if name in parameters:
        return positions(parameters)[place : place + 1] == [name]
    takes_any = any(it.kind is ParameterKind.var_positional for it in parameters)
    return takes_any or place < len(positions(parameters))


def kind(member) -> str:
    """A caller cannot tell a method from an attribute that holds a function."""
    holds_function = member.is_attribute and str(member.annotation).startswith("Callable")
    return "function" if holds_function else member.kind.value


def base_names(cls) -> set[str]:
    bases = [base for it in (cls, *cls.mro()) for base in it.bases]
    return {str(it).partition("[")[0].rpartition(".")[2] for it in bases}


def result_classes(member) -> list:
    """The package's own classes in the type of an attribute, or of what a function returns."""
    annotation = member.annotation
    parts = annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else []
    paths = [it.canonical_path for it in parts if isinstance(it, griffe.ExprName)]
    found = [member.modules_collection[it] for it in paths if it.startswith("seedbank.")]
    return [it for it in found if it.is_class]


def load(tree: Path) -> griffe.Module:
    return griffe.load("seedbank", search_paths=[tree / "python"], allow_inspection=False)


def main(release: Path, present: Path) -> None:
    comparison = Comparison(UserDocs(release))
    broken = list(comparison.breakages("seedbank", load(release), load(present)))
    summary = f"Python: {len(comparison.compared)} documented names, {len(broken)} broken"
    print(*broken, summary, sep="\n")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
