"""Reading a function's signature and docstring as a tool's definition."""

import builtins
import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
import pydantic

from agency._schemas.pydantic_types import explain, json_schema, rebuild_typed_dicts
from agency._util.checks import check_nesting
from agency._util.signatures import read_signature
from agency.errors import ToolError

_MOST_FUNCTIONS = 2000


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        inner, bound = function, set[str]()
        while isinstance(inner, partial):
            bound |= inner.keywords.keys()
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.description = (docstring.description or "").strip()
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params}

        # Fields get plain names and aliases, as a parameter may be called `schema` or `_id`.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, parameter in read_signature(function).parameters.items():
            if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"The tool {self.name!r} must take {name!r} as a keyword.")
            kind = Any if parameter.annotation is parameter.empty else self._type_of(parameter, inner)
            details: dict[str, Any] = {"description": notes[name]} if notes.get(name) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            field = f"field{len(fields)}"
            fields[field] = (Annotated[kind, pydantic.Field(alias=name, **details)], default)
            self._names[field] = name

        config = pydantic.ConfigDict(extra="forbid")
        try:
            model = pydantic.create_model(
                "Arguments", __config__=config, __module__=inner.__module__, **fields
            )
            self.schema = json_schema(pydantic.TypeAdapter(model))
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise TypeError(
                f"The tool {self.name!r} has a parameter that JSON cannot hold. Bind it with "
                f"functools.partial, or change its type. {error.message}"
            ) from None
        check_nesting("A tool's schema", self.schema)
        self._model = model
        self.has_schema_hook = _has_schema_hook(model.__pydantic_core_schema__)

    def _type_of(self, parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
        """Evaluate one annotation. A bound parameter's may name a type that only type checkers import."""
        names, local = _namespaces(function)
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return rebuild_typed_dicts(get_type_hints(holder, names, local, include_extras=True)["value"])
        except NameError as error:
            raise TypeError(
                f"The type of {parameter.name!r} in the tool {self.name!r} cannot be found: {error}. "
                "Define or import it at the top level of the module, and not only for type checkers."
            ) from None

    def validate(self, arguments: str) -> dict[str, Any]:
        try:
            values = self._model.model_validate_json(arguments)
        except pydantic.ValidationError as error:
            raise ToolError(f"Invalid arguments: {explain(error)}") from None
        return {name: getattr(values, field) for field, name in self._names.items()}


# A cache, by the unbound function and then by which of its parameters are bound. No bound value is kept.
_signatures: weakref.WeakKeyDictionary[FunctionType, dict[object, Signature]] = weakref.WeakKeyDictionary()


def signature_of(function: Callable[..., Any]) -> Signature:
    """Return a cached signature, since a server may bind the same function anew for each request."""
    inner, bound = function, []
    # `inspect.signature` obeys a partial's `__wrapped__` or `__signature__` in place of its arguments.
    while type(inner) is partial and vars(inner).keys().isdisjoint({"__wrapped__", "__signature__"}):
        bound.append((len(inner.args), frozenset(inner.keywords)))
        inner = inner.func
    owner = None
    if inspect.ismethod(inner):
        owner = inner.__self__ if inspect.isclass(inner.__self__) else type(inner.__self__)
        inner = inner.__func__
    if not inspect.isfunction(inner):
        return Signature(function)

    # A default or an annotation may refer to its own function, which the cache would then keep alive.
    if len(_signatures) > _MOST_FUNCTIONS:
        _signatures.clear()
    known, binding = _signatures.setdefault(inner, {}), (owner, *bound)
    signature = known.get(binding) or Signature(function)
    if not signature.has_schema_hook:
        known[binding] = signature
    return signature


def _has_schema_hook(node: object) -> bool:
    """Whether the application's own code writes a part of the schema, which may then differ each time."""
    if isinstance(node, list | tuple):
        return any(map(_has_schema_hook, node))
    if not isinstance(node, dict):
        return False
    hooks = [getattr(node.get("cls"), "model_config", {}).get("json_schema_extra")]
    for name, value in node.items():
        if isinstance(name, str) and name.startswith("pydantic_js_"):
            hooks += value if isinstance(value, list) else [value]
    if any(
        callable(hook) and not str(getattr(hook, "__module__", "")).startswith("pydantic") for hook in hooks
    ):
        return True
    return any(_has_schema_hook(value) for name, value in node.items() if name != "default")


def _namespaces(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the global and the local names that a callable's annotations may use."""
    function = inspect.unwrap(function)
    owner = getattr(function, "__self__", function)
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = inspect.unwrap(type(function).__call__)
    names = getattr(function, "__globals__", None) or vars(inspect.getmodule(function) or builtins)
    local: dict[str, Any] = {}
    if inspect.isfunction(function) and function.__closure__:
        with suppress(ValueError):  # A variable that is not yet assigned.
            for name, value in inspect.getclosurevars(function).nonlocals.items():
                if inspect.isclass(value) or not (name in names or hasattr(builtins, name)):
                    local[name] = value
    # As in Python, only the class in which the function was written can hide a name of the module.
    written_in = (
        function.__qualname__ if inspect.isclass(function) else function.__qualname__.rpartition(".")[0]
    )
    for kind in reversed((owner if inspect.isclass(owner) else type(owner)).__mro__):
        for name, value in vars(kind).items():
            if inspect.isclass(value) and (kind.__qualname__ == written_in or name not in names):
                local[name] = value
    return names, local
