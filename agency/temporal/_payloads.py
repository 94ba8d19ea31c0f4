"""What crosses between a workflow and our activities. Running workflows hold it, so it may only gain fields.

Each payload is a JSON array: any messages, and then an object of fields. Each item has a line of its own, so
that a store can keep a message once, however many requests repeat it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from agency import errors
from agency._util.text import fix_surrogates, shorten
from agency.client import Usage
from agency.errors import AgencyError, ScriptError, WorkflowSetupError, newer_format

Fields = dict[str, Any]

COMPLETE = "agency.complete"
RUN_TOOL = "agency.run_tool"
REJECT_CACHED = "agency.reject_cached"

FOR_WORKERS = "agency-for-workers"
SEPARATOR = b"},\n{"
LARGEST_INLINE = 1_900_000  # Temporal refuses a payload of over 2 MB.
USE_A_STORE = (
    "Give every worker a file or a Redis URL for large messages: AgencyPlugin(store=...), or --store."
)

_VERSION = 1
_VERSION_KEY = "agency-version"
_LONGEST_ERROR_TEXT = 20_000
_ERROR_FIELDS = ("billable", "retry_after", "partial", "text", "name")
_ERRORS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, AgencyError | ScriptError)
}


def encode(
    fields: Mapping[str, Any], messages: Sequence[Mapping[str, Any]] = (), *, for_workers: bool = False
) -> RawValue:
    """Write a payload. The SDK's converter would sort keys, but a model follows a schema's order of keys.

    A payload that is `for_workers` goes to the store even if it is small, since no client has to read it.
    """
    lines = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in (*messages, fields)]
    data = ("[" + ",\n".join(lines) + "]").encode("utf-8", "backslashreplace")
    metadata = {"encoding": b"json/plain", _VERSION_KEY: b"%d" % _VERSION}
    return RawValue(Payload(metadata=metadata | ({FOR_WORKERS: b"1"} if for_workers else {}), data=data))


def decode(value: RawValue) -> tuple[Fields, list[Fields]]:
    if (found := int(value.payload.metadata.get(_VERSION_KEY, b"1"))) > _VERSION:
        raise newer_format("What another worker has written to this workflow", found, _VERSION)
    *messages, fields = json.loads(value.payload.data)
    return fields, messages


def too_large(what: str, size: int) -> WorkflowSetupError:
    return WorkflowSetupError(f"{what} has {size / 1e6:.1f} MB, and Temporal takes 2 MB. {USE_A_STORE}")


def error_to_dict(error: Exception) -> Fields:
    """Write an error. An application's own subclass is written as the nearest class of this library."""
    name = next(kind.__name__ for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind)
    fields = {"message": fix_surrogates(str(error))} | {
        key: getattr(error, key) for key in _ERROR_FIELDS if key in vars(error)
    }
    data = {key: shorten(v, _LONGEST_ERROR_TEXT) if isinstance(v, str) else v for key, v in fields.items()}
    if isinstance(usage := getattr(error, "usage", None), Usage):
        data["usage"] = usage.to_dict()
    return data | {"type": name, "notes": getattr(error, "__notes__", [])}


def error_from_dict(data: Mapping[str, Any]) -> Exception:
    error = _ERRORS.get(data["type"], AgencyError)(data["message"])
    vars(error).update({key: data[key] for key in _ERROR_FIELDS if key in data})
    if "usage" in data:
        vars(error)["usage"] = Usage.from_dict(data["usage"])
    for note in data["notes"]:
        error.add_note(note)
    return error
