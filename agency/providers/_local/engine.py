"""A model loaded into `mistralrs`. Every call here blocks, so `Local` makes them on a thread."""

import json
import os
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

from agency._util.checks import import_extra
from agency._util.fields import without_unset
from agency.client import Request
from agency.errors import ContextOverflowError, RequestError
from agency.providers._local.hub import download
from agency.providers._wire.chat.request import encode_message, encode_tool
from agency.providers._wire.common import Json, hosted_tools
from agency.providers._wire.history import alternating
from agency.providers._wire.schemas import may_call_tools, with_schema_prompt
from agency.providers._wire.target import Target
from agency.providers._wire.tool_files import TOOL_FILES

TARGET = Target(endpoint="local", native=False, refused=TOOL_FILES)

_NEEDED_FILES = ["config.json", "tokenizer_config.json", "*.safetensors"]
_OTHER_FILES = ["*.json", "*.jinja", "tokenizer.model"]
_OVERFLOW = re.compile(r"sequence length is greater|too long|maximum (sequence|context)", re.IGNORECASE)

# The prefix cache is freed once it has both. Fewer calls would leave a long conversation with no cache.
_CACHED_CALLS, _CACHED_TOKENS = 8, 16_384
_LEAST_TOKENS_CACHED = 512  # An entry takes about as much memory as this many, however short it is.


def import_engine() -> Any:
    os.environ.setdefault("RUST_LOG", "off")  # It logs at INFO, and its errors reach us as exceptions.
    return import_extra("mistralrs", extra="local", feature="Local")


def encode(request: Request) -> Json:
    """Return the arguments of mistralrs's `ChatCompletionRequest`."""
    if any(message.attachments and message.role == "user" for message in request.messages):
        raise RequestError("Local runs text models only, so it cannot take an attachment.")
    hosted_tools(request, TARGET, {})  # It has none, so this refuses any.
    messages = alternating(with_schema_prompt(request).messages)
    arguments = without_unset(
        messages=[encode_message(message, TARGET, {"endpoint": None}) for message in messages],
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        reasoning_effort=request.effort,
        stop_seqs=list(request.stop),
    )
    if may_call_tools(request):
        if request.tool_choice not in (None, "auto"):
            raise RequestError("Local cannot force a tool call. Leave tool_choice unset.")
        arguments["tool_schemas"] = [json.dumps(encode_tool(tool)) for tool in request.tools]
    elif request.output_schema is not None:
        # Left free to choose its whitespace, a small model writes it for ever.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        compact = dict(request.output_schema) | {"x-guidance": spacing}
        arguments |= {"grammar_type": "json_schema", "grammar": json.dumps(compact)}
    return arguments | dict(request.params)


class Engine:
    def __init__(self, model: str, quantize: str | None) -> None:
        self._mistralrs = import_engine()
        self._takes_tools: bool | None = None
        self._model, self._path, self._quantize = model, find_model(model), quantize
        self._runner: Any = self._new_runner()
        self._cached_calls = self._cached_tokens = 0

    def free_cache_if_full(self) -> None:
        """Start the engine again, since on a CPU it never evicts a cached prefix (mistral.rs issue 1961)."""
        if self._cached_calls >= _CACHED_CALLS and self._cached_tokens >= _CACHED_TOKENS:
            self._runner = None  # The old weights go before the new ones come.
            self._runner = self._new_runner()
            self._cached_calls = self._cached_tokens = 0

    def _new_runner(self) -> Any:
        mistralrs, path, quantize = self._mistralrs, self._path, self._quantize
        if path.is_file():
            which = mistralrs.Which.GGUF(quantized_model_id=str(path.parent), quantized_filename=path.name)
            quantize = None
        else:
            dtype = mistralrs.ModelDType.F32  # Half precision is slower on a CPU.
            which = mistralrs.Which.Plain(model_id=str(path), dtype=dtype)
        try:
            # Reading several prompts in one batch crashes a quantised model.
            return mistralrs.Runner(which=which, token_source="none", in_situ_quant=quantize, max_seqs=1)
        except (ValueError, RuntimeError) as error:
            raise RequestError(f"Could not load the model {self._model!r}: {_first_line(error)}") from None

    def generate(self, request: Request) -> Generator[Json, None, None]:
        """Yield the reply as Chat Completions events. Closing the iterator stops the model."""
        try:
            arguments = encode(request)
            if may_call_tools(request):
                self._check_takes_tools()
            self._cached_calls += 1
            self._cached_tokens += _LEAST_TOKENS_CACHED
            for chunk in self._send(stream=True, **arguments):
                if chunk.usage is not None:
                    self._cached_tokens += max(0, chunk.usage.total_tokens - _LEAST_TOKENS_CACHED)
                yield _as_event(chunk)
        except (ValueError, TypeError, RuntimeError) as error:
            if _OVERFLOW.search(str(error)):
                raise ContextOverflowError(
                    f"The request is too long for the model; shorten it or use a memory. {_first_line(error)}"
                ) from None
            raise RequestError(f"The local model could not answer: {_first_line(error)}") from None

    def _check_takes_tools(self) -> None:
        """A chat template with no place for tools drops them silently. The prompt's size shows that."""
        if self._takes_tools is None:
            probe = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
            function = {"name": "probe", "description": "A tool.", "parameters": {"type": "object"}}
            with_tool = self._send(
                **probe, tool_schemas=[json.dumps({"type": "function", "function": function})]
            )
            self._takes_tools = with_tool.usage.prompt_tokens > self._send(**probe).usage.prompt_tokens
        if not self._takes_tools:
            raise RequestError(
                "This model's chat template has no place for tools. Use ReAct, or another model."
            )

    def _send(self, **arguments: Any) -> Any:
        if "tool_schemas" in arguments:
            arguments.setdefault("tool_choice", self._mistralrs.ToolChoice.Auto)
        request = self._mistralrs.ChatCompletionRequest(model="default", **arguments)
        return self._runner.send_chat_completion_request(request)


def _as_event(chunk: Any) -> Json:
    choice = chunk.choices[0]
    calls = [
        {"id": call.id, "function": {"name": call.function.name, "arguments": call.function.arguments}}
        for call in choice.delta.tool_calls or ()
    ]
    delta = {
        "content": choice.delta.content,
        "reasoning": choice.delta.reasoning_content,
        "tool_calls": calls,
    }
    event: Json = {"choices": [{"delta": delta, "finish_reason": choice.finish_reason}]}
    if chunk.usage is not None:
        event["usage"] = {
            "prompt_tokens": chunk.usage.prompt_tokens,
            "completion_tokens": chunk.usage.completion_tokens,
        }
    return event


def find_model(model: str) -> Path:
    """Return the model's folder or GGUF file, downloading it if need be."""
    path = Path(model).expanduser()
    if path.is_file() or (path / "config.json").is_file():
        return path.absolute()
    if path.is_dir() or path.suffix == ".gguf" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise RequestError(
            f"There is no model at {model}: it must be a GGUF file or a folder with config.json."
        )
    return download(model, needed=_NEEDED_FILES, also=_OTHER_FILES)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
