"""OpenTelemetry spans, by the GenAI conventions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from agency._util.fields import without_unset
from agency.config import Config
from agency.errors import Paused
from agency.messages import Message, ToolCall
from agency.record import ToolOutcome

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}


class Tracer:
    """Starts spans with the settings of one `Traced`.

    Attributes:
        content: Whether spans may hold what could be private, such as messages and the text of errors.
    """

    def __init__(self, tracer_provider: Any, *, content: bool) -> None:
        from opentelemetry import trace

        self.content = content
        self._trace = trace
        self._tracer = trace.get_tracer("agency", tracer_provider=tracer_provider)

    @contextmanager
    def span(self, operation: str, subject: str | None, attributes: dict[str, Any]) -> Iterator["Span"]:
        """Make a span the current one for a block, and mark it if the block raises."""
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=self._trace.SpanKind.CLIENT if operation == "chat" else self._trace.SpanKind.INTERNAL,
            attributes=without_unset(**{"gen_ai.operation.name": operation}, **attributes),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Paused:
                span.set_attribute("agency.paused", True)
                raise
            except BaseException as error:
                self._mark_failed(span, type(error).__name__, str(error))
                raise

    def agent_span(self, config: Config, provider: str, model: str | None) -> AbstractContextManager["Span"]:
        """Start a turn's span. It has no usage, so that summing all spans gives what was spent."""
        attributes = {
            "gen_ai.agent.name": config.name,
            "gen_ai.conversation.id": config.conversation,
            "gen_ai.provider.name": provider_name(provider),
            "gen_ai.request.model": config.model or model,
        }
        return self.span("invoke_agent", config.name, attributes)

    def tool_span(self, agent: str, name: str, call: ToolCall) -> AbstractContextManager["Span"]:
        attributes = {
            "gen_ai.agent.name": agent,
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": call.arguments if self.content else None,
        }
        return self.span("execute_tool", name, attributes)

    def add_tool_result(self, span: "Span", outcome: ToolOutcome, result: Message) -> None:
        if outcome == "failed":
            self._mark_failed(span, "ToolError", result.text)
        elif outcome == "declined":
            span.set_attribute("agency.declined", True)
        elif self.content:
            span.set_attribute("gen_ai.tool.call.result", result.text)

    def _mark_failed(self, span: "Span", kind: str, text: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(self._trace.StatusCode.ERROR, text if self.content else None)


def provider_name(name: str) -> str:
    return _PROVIDER_NAMES.get(name, name)
