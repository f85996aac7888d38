"""Which Trident step a thread or a coroutine is working for, so that its output can say so."""

from contextvars import ContextVar

CURRENT_STEP: ContextVar[str | None] = ContextVar("current_step", default=None)
