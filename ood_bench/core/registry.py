"""Named classes, found without importing them."""

import re
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.resources import files
from typing import Any, TypeVar

from ood_bench.core.errors import UserError, match_name

T = TypeVar("T", bound=type)

_DECORATOR = re.compile(r'^@(?:register_\w+|[A-Z]+\.register)\((".*")\)$', re.MULTILINE)


class Registry:
    """The classes that a package and the user's plug-ins register under a name and aliases."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self.package = package
        self._classes: dict[str, type] = {}

    @cached_property
    def _entries(self) -> dict[str, tuple[str, str]]:
        """Each name and alias, with its main name and module.

        Built-in names are read from the source text, because importing a module loads torch
        and a mistyped name should be answered at once.
        """
        entries: dict[str, tuple[str, str]] = {}
        for file in sorted(files(self.package).iterdir(), key=lambda file: file.name):
            if file.name.endswith(".py"):
                for arguments in _DECORATOR.findall(file.read_text(encoding="utf-8")):
                    names = re.findall(r'"([^"]+)"', arguments)
                    entries |= dict.fromkeys(names, (names[0], f"{self.package}.{file.name[:-3]}"))
        return entries

    def register(self, name: str, *aliases: str) -> Callable[[T], T]:
        def decorate(cls: T) -> T:
            for spelling in (name, *aliases):
                for taken, (_, module) in self._entries.items():
                    if taken.lower() == spelling.lower() and module != cls.__module__:
                        raise UserError(f"The {self.kind} name {spelling!r} is taken by {module}.")
                self._entries[spelling] = (name, cls.__module__)
            self._classes[name] = cls
            return cls

        return decorate

    def names(self) -> list[str]:
        return sorted({name for name, _ in self._entries.values()}, key=str.lower)

    def spell(self, name: str) -> str:
        """The main name behind any spelling or alias."""
        return self._entries[match_name(self.kind, name, sorted(self._entries, key=str.lower))][0]

    def __getitem__(self, name: str) -> Any:
        name = self.spell(name)
        if name not in self._classes:
            import_module(self._entries[name][1])
        return self._classes[name]
