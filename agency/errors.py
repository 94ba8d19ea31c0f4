"""Everything that can go wrong, as one tree.

```
AgencyError
  TransientError           the only kind worth retrying
    IncompleteReplyError
  AuthError  BillingError  RequestError  ContextOverflowError  OutputError
  CacheMissError  ToolError  Paused
  FormatError  BusyError  MissingExtraError
  LimitError
    StepLimitError  BudgetError  MemoryLimitError
```

A nonsense argument, such as `BufferMemory(0)`, is a plain `ValueError` or `TypeError`.
"""

from typing import Any, Literal

# What an error's class stops. "call" is only the tool call or the item that raised the error. "turn" also
# passes through a tool. "job" does that too, and stops `each` and `agency map`: other items would fail alike.
_Ends = Literal["call", "turn", "job"]


class AgencyError(Exception):
    """The root of the library's errors.

    Attributes:
        billable: Whether the vendor may bill the attempt that raised it: the request went out, and was not
            refused. A `Budget` or a `Quota` then charges for it.
        usage: That attempt's `Usage`, if the server reported it before its reply was discarded.
    """

    billable: bool = False
    usage: Any = None
    _ends: _Ends = "call"


class TransientError(AgencyError):
    """A failure that may pass: throttling, overload, a timeout or a lost connection.

    Attributes:
        retry_after: The seconds that the server asked us to wait, if it did.
        timed_out: Whether a provider's `timeout` or `idle_timeout` ended the attempt.
        needs_retry: Whether the agent should try again. A hosted provider sets it, unless the attempt timed
            out or had streamed text. A wrapper that makes attempts of its own clears it.
    """

    timed_out: bool = False
    needs_retry: bool = False

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class IncompleteReplyError(TransientError):
    """A reply began and did not finish.

    Attributes:
        partial: The text that had arrived.
    """

    billable = True

    def __init__(self, message: str = "", *, partial: str = "", retry_after: float | None = None) -> None:
        super().__init__(message, retry_after=retry_after)
        self.partial = partial


class AuthError(AgencyError):
    """The key is missing, wrong or not allowed to do this."""

    _ends: _Ends = "job"


class BillingError(AgencyError):
    """The account is out of money or has reached a spending cap."""

    _ends: _Ends = "job"


class RequestError(AgencyError):
    """The request cannot succeed as it is."""


class ContextOverflowError(AgencyError):
    """The request is longer than the model's context."""


class OutputError(AgencyError):
    """The reply was cut, refused or filtered, left a tool call in its text, or was not what was asked for.

    Attributes:
        text: What the model wrote instead.
        is_refusal: Whether the model refused, or the vendor's filter stopped the reply.
    """

    def __init__(self, message: str = "", *, text: str = "", is_refusal: bool = False) -> None:
        super().__init__(message)
        self.text = text
        self.is_refusal = is_refusal


class CacheMissError(AgencyError):
    """A replay-only cache has no reply for this request."""

    _ends: _Ends = "turn"


class ToolError(AgencyError):
    """Raise this in a tool to show the model the whole message."""


class Paused(AgencyError):
    """The turn waits for a decision on the calls in `awaiting`. An `approve` function may raise this."""

    _ends: _Ends = "turn"


class LimitError(AgencyError):
    """A limit that the program set was reached."""


class StepLimitError(LimitError):
    """The turn used `max_steps` requests without an answer."""


class BudgetError(LimitError):
    """A budget cannot pay for this call, or for the rest of its reply.

    Attributes:
        name: The budget that ran out.
        text: What the model had written, if the budget cut its reply.
    """

    def __init__(self, message: str = "", *, name: str = "", text: str = "") -> None:
        super().__init__(message)
        self.name = name
        self.text = text

    _ends: _Ends = "job"


class MemoryLimitError(LimitError):
    """The messages that must be sent do not fit in the memory's limit."""


class FormatError(AgencyError, ValueError):
    """Stored data is damaged, or was written by a newer release."""


class BusyError(AgencyError, RuntimeError):
    """The agent is in the middle of a turn, or the system of a run."""


class MissingExtraError(AgencyError, ImportError):
    """A feature needs a package that is not installed."""


class CallerError(Exception):
    """Carries an error of a caller's `approve` or `checkpoint` out through the helpers that called it."""

    _ends: _Ends = "turn"

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class WorkflowSetupError(RequestError):
    """A workflow uses what cannot run there, or what its worker lacks."""

    _ends: _Ends = "job"


class ScriptError(AssertionError):
    """A test's script ran out, or failed an assertion."""

    _ends: _Ends = "job"


def newer_format(what: object, found: object, readable: int) -> FormatError:
    """Return the error for stored data whose version is above the highest that this release reads."""
    return FormatError(
        f"{what} has format version {found}, from a newer release; this one reads up to {readable}. "
        "Upgrade agency-llm."
    )


def ends_turn(error: BaseException) -> bool:
    """Whether an error in a tool is raised to the agent's caller, in place of being shown to the model."""
    return getattr(type(error), "_ends", "call") in ("turn", "job")


def ends_job(error: BaseException) -> bool:
    """Whether an error in one item of `each` or `agency map` stops the other items too."""
    if isinstance(error, BudgetError) and error.billable:
        return False  # One reply was cut at its share. The budget may well pay for the other items.
    return getattr(type(error), "_ends", "call") == "job"
