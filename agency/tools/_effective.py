"""Writing a tool's validated arguments as JSON, so that `approve` sees the values that the tool will get."""

import dataclasses
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import pydantic
import pydantic_core


def as_shown(written: str, values: Mapping[str, Any]) -> str:
    """Return the values of the arguments that were written. If only the spacing differs, return `written`."""
    given = json.loads(written)
    plain = {name: _plain(values[name]) for name in given if name in values}
    text = json.dumps(plain, ensure_ascii=False)
    return written if plain == given and "".join(text.split()) == "".join(written.split()) else text


def _plain(value: Any) -> Any:
    """Return JSON values. Pydantic serialisers are skipped, since they may hide or change a field."""
    if isinstance(value, pydantic.RootModel):
        return _plain(value.root)
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields
        aliases = {name: alias for name in fields if isinstance(alias := fields[name].validation_alias, str)}
        return {
            aliases.get(name, name): _plain(item) for name, item in value if name in value.model_fields_set
        }
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = {key: _plain(item) for key, item in value.items()}
    elif isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    elif isinstance(value, pydantic.SecretStr):
        return value.get_secret_value()
    elif isinstance(value, Decimal):  # pydantic writes a text, which a limit cannot be compared with.
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return pydantic_core.to_jsonable_python(value, fallback=str, inf_nan_mode="constants")
