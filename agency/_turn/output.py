"""Getting a value of a given type from a model."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import pydantic

from agency._metering.recorder import Recorder
from agency._util.pydantic_types import explain, json_schema, rebuild_typed_dicts
from agency._util.schema_checker import SchemaChecker
from agency._util.text import shorten
from agency.client import Delta, Reply, Request
from agency.errors import OutputError
from agency.messages import Message

RETRY_PROMPT = (
    "That answer cannot be used: {problem}\nReply with only a JSON object that fits this schema:\n{schema}"
)

_ATTEMPTS = 3
_LONGEST_QUOTE = 4000
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Output:
    """The type that a turn must end with."""

    def __init__(self, kind: Any) -> None:
        self._adapter, self._schema = _from_schema(kind) if isinstance(kind, Mapping) else _from_type(kind)
        self._wrapped = self._schema.get("type") != "object"
        if self._wrapped:  # Providers only enforce objects.
            definitions = {
                key: self._schema.pop(key) for key in ("$defs", "definitions") if key in self._schema
            }
            wrapper = {"type": "object", "properties": {"value": self._schema}, "required": ["value"]}
            self._schema = wrapper | {"additionalProperties": False} | definitions

    def first_request(self, request: Request) -> Request:
        return replace(request, output_schema=self._schema, sink=None)

    async def obtain(
        self, complete: Callable[[Request], Awaitable[Reply]], request: Request
    ) -> tuple[Reply, Any]:
        """Ask until a reply is a valid value or uses tools. Only a valid value's text reaches the sink."""
        with Recorder() as recorder:
            try:
                return await self._ask(complete, request)
            except OutputError:
                await recorder.invalidate_replies()
                raise

    async def _ask(
        self, complete: Callable[[Request], Awaitable[Reply]], request: Request
    ) -> tuple[Reply, Any]:
        next_request = self.first_request(request)
        for _ in range(_ATTEMPTS):
            with Recorder() as recorder:
                reply = await complete(next_request)
            text = reply.message.text
            if reply.finish == "refusal":
                raise OutputError(f"The model refused to give a value: {shorten(text, 200)!r}", text=text)
            if reply.finish == "length":
                raise OutputError("The value was cut at the token limit. Raise max_tokens.", text=text)
            if reply.message.tool_calls or reply.finish == "unfinished":
                return reply, None
            try:
                value = self._parse(text)
            except pydantic.ValidationError as error:
                if recorder.last_success is not None:
                    recorder.last_success.reject()
                problem = explain(error)
                next_request = self._again(next_request, text, problem)
            else:
                if request.sink is not None:
                    await request.sink(Delta(text, reasoning=reply.message.reasoning or ""))
                return reply, value
        raise OutputError(
            f"The model gave no valid value in {_ATTEMPTS} attempts. The last: {problem}", text=text
        )

    def _parse(self, text: str) -> Any:
        text = text.strip()
        if not text.startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
            text = fenced[1].strip()
        if not self._wrapped:
            return self._adapter.validate_json(text)
        # A server that ignores the schema may give the value bare, or a bare word for a string.
        with suppress(ValueError, RecursionError):
            document = json.loads(text)
            if isinstance(document, dict) and list(document) == ["value"]:
                text = json.dumps(document["value"])
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError:
            if not text or text.startswith(("{", "[", '"')) or text == "null":
                raise
            return self._adapter.validate_json(json.dumps(text))

    def _again(self, request: Request, text: str, problem: str) -> Request:
        complaint = RETRY_PROMPT.format(problem=problem, schema=json.dumps(self._schema, ensure_ascii=False))
        rejected = [
            Message("assistant", shorten(text, _LONGEST_QUOTE)),
            Message("user", complaint, origin="output"),
        ]
        # With the tools out of play, a server that enforces schemas by grammar can do so.
        return replace(
            request, messages=[*request.messages, *rejected], tool_choice="none" if request.tools else None
        )


def _from_type(kind: Any) -> tuple[pydantic.TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(rebuild_typed_dicts(kind))
        return adapter, json_schema(adapter)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise TypeError(f"output={kind!r} is not a type that JSON can hold. {error.message}") from None


def _from_schema(schema: Mapping[str, Any]) -> tuple[pydantic.TypeAdapter[Any], dict[str, Any]]:
    checker = SchemaChecker(schema)

    def check(value: Any) -> Any:
        if problems := checker.problems(value):
            raise ValueError(problems)
        return value

    return pydantic.TypeAdapter(Annotated[Any, pydantic.AfterValidator(check)]), dict(schema)
