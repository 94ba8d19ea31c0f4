"""How long one attempt's reply may be."""

from agency._calls.backend import Backend
from agency._calls.model_limits import LONGEST_REPLY
from agency._calls.usage import read_count, thinking_budget
from agency.client import Reply, Request
from agency.tokens import estimate_input

TYPICAL_REPLY_TOKENS = 1024

# The library cannot tell what a user's client takes. Anthropic's SDK, for one, refuses over 21,333 tokens.
_LONGEST_FOR_A_USERS_CLIENT = 16_384


class ReplyLimit:
    """The user's limit, or else the model's own, which budgets may lower.

    Attributes:
        is_asked: Whether the user set it. Then it is never changed.
        default: What the provider sends if there is no other limit.
        tokens: The limit on one reply.
        thinking: The tokens of it that `params` set aside for thinking.
        choices: How many replies the request asks for.
        is_withheld: Whether the client is not told of it, and so may write more.
        is_reserved: Whether a budget has reserved for `tokens`.
        cut_by: The name of the budget that lowered it last.
    """

    def __init__(self, backend: Backend, request: Request) -> None:
        params, asked = backend.params_for(request), backend.asked_limit(request)
        self.default = backend.default_limit(request)
        model = request.model or backend.model
        self._backend = backend
        # OpenAI's models stop at `LONGEST_REPLY` or sooner by themselves, all but the "pro" ones. Sending
        # that limit would only use up the account's rate limit.
        stops_by_itself = backend.throttles_by_limit and "-pro" not in (model or "")
        self._sends_longest = backend.is_ours and not stops_by_itself
        self.is_asked = asked is not None
        self.tokens = asked or self.default or LONGEST_REPLY
        self.thinking = thinking_budget(params)
        self.choices = backend.choices(request)
        self.is_withheld = backend.is_limit_withheld
        self.is_reserved = False
        self.cut_by: str | None = None
        if not self.is_asked:
            known = backend.model_limit(model)
            self.tokens = min(
                self.tokens, known.longest_reply(estimate_input(request) if known.context else 0)
            )

    @property
    def total(self) -> int:
        """The most output tokens that the attempt can be billed for."""
        return self.tokens * self.choices

    @property
    def expected(self) -> int:
        """The limit that is sent, or a typical length if none is."""
        return self.tokens if self.is_asked or self.is_reserved or self.default else TYPICAL_REPLY_TOKENS

    def largest_up_to(self, tokens: int) -> int:
        """Return the largest limit that can be sent, of those up to this one."""
        if tokens >= self.tokens:
            return self.tokens
        return tokens if self._backend.is_ours else min(tokens, _LONGEST_FOR_A_USERS_CLIENT)

    def reserve(self, tokens: int, budget: str | None) -> None:
        if not self.is_asked:
            self.is_reserved = True
            if tokens < self.tokens:
                self.tokens, self.cut_by = tokens, budget

    @property
    def is_sent(self) -> bool:
        """Whether a budget's limit goes into the request."""
        return self.is_reserved and (self._sends_longest or self.tokens < LONGEST_REPLY)

    def applied_to(self, request: Request) -> Request:
        return self._backend.with_limit(request, self.tokens) if self.is_sent else request

    def has_cut(self, reply: Reply) -> bool:
        """Whether a cut reply ended at a budget's limit, and not at a lower one of the server's."""
        written = read_count(reply.usage.output_tokens)
        reached = not written or written >= self.tokens * 0.9  # Servers count the last tokens differently.
        return self.cut_by is not None and reached
