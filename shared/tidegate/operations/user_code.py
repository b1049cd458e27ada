"""Loads the Python that sits beside tidegate.toml, and turns its exceptions into task failures."""

import ast
import contextlib
import importlib.util
import inspect
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, ClassVar

from tidegate.core.errors import ConfigError, TaskFailed
from tidegate.operations.threads import CodeInterrupted

# The source of each module when it was imported, so that one process can load an edited or another project.
_imported: dict[str, tuple[Path, str]] = {}


class InvalidOutput(Exception):
    """Raise it from a `check` function to have the model try again.

    `detail` tells the model what to fix and may quote the answer. `summary` is what logs and records show.
    """

    def __init__(self, detail: str = "", *, summary: str = "The check function rejected the answer.") -> None:
        super().__init__(summary)
        self.summary = summary
        self.detail = str(detail) or summary

    def __reduce__(self) -> tuple[Callable[[str], "InvalidOutput"], tuple[str]]:
        """A subclass of the user's crosses to the worker as this class."""
        return partial(InvalidOutput, summary=self.summary), (self.detail,)


class UserCode:
    """One `module:name`, or a class that the caller has in hand."""

    def __init__(self, setting: str, reference: str | type, folder: Path) -> None:
        self._setting = setting
        self._folder = folder.resolve()
        if not isinstance(reference, str):
            # Its source is unknown, so it counts as edited. Stored replies are then checked again, for free.
            self.sources = {reference.__name__: (self._folder, uuid.uuid4().hex)}
            self.target: Any = reference
            return
        module, _, name = reference.partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), name)):
            raise ConfigError(f"{setting} must look like module:name, such as ops:check.")
        if _find(module, self._folder) is None:
            file = module.replace(".", "/")
            raise ConfigError(f"{setting} needs {file}.py, which is not beside the configuration file.")
        try:
            self.sources = _sources(module, self._folder)
            loaded = _import(module, self.sources, self._folder)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - Importing runs the user's code.
            absent = f"; install {error.name}" if isinstance(error, ModuleNotFoundError) else ""
            raise ConfigError(f"{setting} cannot be imported: {self._describe(error)}{absent}.") from None
        if Path(getattr(loaded, "__file__", None) or "").resolve() != self.sources[module][0].resolve():
            raise ConfigError(f"{setting}: another module is already called {module}; rename yours.")
        if not hasattr(loaded, name):
            raise ConfigError(f"{setting}: the module {module} has no {name}; define it.")
        self.target = getattr(loaded, name)

    def require_function(self, *parameters: str) -> "UserCode":
        try:
            inspect.signature(self.target).bind(*parameters)
            fits = not inspect.iscoroutinefunction(self.target)
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise ConfigError(f"{self._setting} must be a plain function of ({', '.join(parameters)}).")
        return self

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Lets InvalidOutput through. Any other error fails the task, without its text, which quotes data."""
        try:
            return function(*arguments)
        except (InvalidOutput, CodeInterrupted, KeyboardInterrupt):
            raise
        except BaseException as error:  # noqa: BLE001 - sys.exit() in a check must not stop the worker.
            raise self.fault(f"raised {self._describe(error)}") from None

    def fault(self, what: str) -> TaskFailed:
        return TaskFailed("operation_error", f"{self._setting} {what}; fix it and redrive the task.")

    def _describe(self, error: BaseException) -> str:
        places: list[tuple[str | None, int | None]] = [
            (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError):
            places.append((error.filename, error.lineno))
        for file, line in reversed(places):
            path = Path(file or "")
            if path.is_relative_to(self._folder):
                relative = path.relative_to(self._folder)
                if relative.parts[0] not in _libraries(self._folder) and "site-packages" not in path.parts:
                    return f"{type(error).__name__} at {relative.as_posix()}:{line}"
        return type(error).__name__


def _find(module: str, folder: Path) -> Path | None:
    base = folder.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def _libraries(folder: Path) -> set[str]:
    """What is installed in the folder itself, as it is in a bundle."""
    records = "\n".join(path.read_text(encoding="utf-8") for path in folder.glob("*.dist-info/RECORD"))
    return {"tidegate", *re.findall(r"^\w+(?=/|\.py,)", records, re.MULTILINE)}


def _sources(module: str, folder: Path) -> dict[str, tuple[Path, str]]:
    """The module and those in the folder that it imports, read from source so that processes agree."""
    libraries = _libraries(folder)
    found: dict[str, tuple[Path, str]] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if not name or name in found or (name != module and name.partition(".")[0] in libraries):
            continue
        parent = name.rpartition(".")[0]
        pending.append(parent)
        if path := _find(name, folder):
            source = importlib.util.decode_source(path.read_bytes())
            found[name] = (path, source)
            pending += _imports(ast.parse(source, path), name if path.stem == "__init__" else parent)
    return dict(sorted(found.items()))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


class _DeferredImports:
    """Finds the project's modules that are imported inside a function, without adding to `sys.path`."""

    folders: ClassVar[dict[str, Path]] = {}

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(cls.folders[name])]) if name in cls.folders else None


def _import(module: str, sources: dict[str, tuple[Path, str]], folder: Path) -> Any:
    if any(_imported.get(name, source) != source for name, source in sources.items()):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
    _imported.update({name: source for name, source in sources.items() if name not in sys.modules})
    importlib.invalidate_caches()
    # Cached bytecode misses an edit made within the same second.
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(module)
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(str(folder))
        deferred = {name.partition(".")[0] for name in sources} - sys.modules.keys()
        _DeferredImports.folders |= dict.fromkeys(deferred, folder)
        if deferred and _DeferredImports not in sys.meta_path:
            sys.meta_path.append(_DeferredImports)
