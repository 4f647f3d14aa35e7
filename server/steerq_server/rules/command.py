"""How anything happens to a session.

Constructing a command checks its shape. `apply` then authorizes it, replays a known request id,
and decides. A command may be decided many times, so it keeps nothing from one time to the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Generic, Protocol, TypeVar

from steerq.v1.message_pb2 import Actor
from steerq_server.rules.access import Action, authorize
from steerq_server.rules.callers import Principal, as_actor
from steerq_server.rules.context import Context, Key, Outcome, Receipt, ReceiptKey
from steerq_server.rules.entry import Entry, state_name
from steerq_server.rules.errors import Refusal
from steerq_server.rules.session import Session
from steerq_server.rules.validation import check_id, check_optional_id


class Command(ABC):
    key: Key
    size = 0  # Roughly the bytes that it holds, to bound batches and the backlog.
    only_reads = False

    # What must be in its context, beyond the time and the settings.
    receipt_key: ReceiptKey | None = None
    message_ids: Sequence[str] = ()  # Of those that are final, only the first is loaded.
    upload_ids: Sequence[str] = ()
    preference_of = ""
    needs_holder = False

    def apply(self, session: Session, context: Context) -> Outcome:
        """Leaves the session untouched if it raises."""
        mark = session.mark()
        try:
            return self.run(session, context)
        except BaseException:
            session.rollback(mark)
            raise

    @abstractmethod
    def run(self, session: Session, context: Context) -> Outcome: ...

    def seems_to_change(self, session: Session) -> bool:
        """A guess, which only decides whether the session is read first."""
        return not self.only_reads

    def give_up_folding(self) -> bool:
        """Called when a fold could not be stored. True if deciding again will avoid it."""
        return False


class _Mutation(Protocol):
    @property
    def session_id(self) -> str: ...
    @property
    def actor(self) -> Actor: ...
    @property
    def request_id(self) -> str: ...
    def ClearField(self, field_name: "str", /) -> None: ...
    def DiscardUnknownFields(self) -> None: ...
    def SerializeToString(self) -> bytes: ...


_R = TypeVar("_R")


class Request(Command, Generic[_R]):
    """A unary mutation. It takes over its request, and may modify it."""

    action: Action
    moderated_text = ""
    # Set before it is submitted, where there is a moderator.
    verdict: Refusal | None = None

    def __init__(self, principal: Principal, request: _R) -> None:
        mutation: _Mutation = request  # type: ignore[assignment]
        self.request = request
        self.key = principal.tenant, check_id("session_id", mutation.session_id)
        self.caller = as_actor(principal, mutation.actor)
        self.request_id = check_optional_id("request_id", mutation.request_id)
        if self.request_id:
            self.receipt_key = self.request_id, self.caller.identity
        # What remains is what makes two requests the same.
        mutation.ClearField("actor")
        mutation.DiscardUnknownFields()
        self.validate()

    def validate(self) -> None:
        """Refuses a malformed request, and notes what the command needs."""

    @abstractmethod
    def decide(self, session: Session, context: Context) -> Outcome: ...

    def comparable(self, context: Context) -> bytes:
        """Bytes that are equal for requests that are equal by value."""
        mutation: _Mutation = self.request  # type: ignore[assignment]
        return mutation.SerializeToString()

    def authorize(self, session: Session) -> None:
        if session.deleted_at:
            raise session_deleted()
        authorize(self.caller, self.action, session)

    def replay(self, session: Session, context: Context) -> Outcome | None:
        receipt = self.receipt_key and context.receipts.get((session.key, self.receipt_key))
        if not receipt:
            return None
        if receipt.fingerprint != self._fingerprint(context):
            raise request_id_reused()
        return replace(receipt.outcome, replayed=True)

    def run(self, session: Session, context: Context) -> Outcome:
        self.authorize(session)
        if replayed := self.replay(session, context):
            return replayed
        if self.verdict:
            raise self.verdict
        revision = session.revision
        outcome = self.decide(session, context)
        if self.receipt_key and session.revision > revision:
            keep_receipt(
                session, context, Receipt(self.receipt_key, self._fingerprint(context), outcome)
            )
        return outcome

    def _fingerprint(self, context: Context) -> bytes:
        return fingerprint(type(self.request).__name__, self.comparable(context))


class Precheck(Command):
    """The checks that come before moderation. Its outcome is `replayed` for a known request."""

    only_reads = True

    def __init__(self, request: "Request[_R]") -> None:
        self._request = request
        self.key = request.key
        self.receipt_key = request.receipt_key
        self.upload_ids = request.upload_ids

    def run(self, session: Session, context: Context) -> Outcome:
        self._request.authorize(session)
        return self._request.replay(session, context) or Outcome(session.revision)


def fingerprint(request_type: str, comparable: bytes) -> bytes:
    return blake2b(request_type.encode() + comparable, digest_size=16).digest()


def keep_receipt(session: Session, context: Context, receipt: Receipt) -> None:
    """Stores it with the latest change, and shows it to the rest of the batch."""
    session.changes[-1].receipt = receipt
    context.receipts[session.key, receipt.key] = receipt


def named_message(session: Session, context: Context, message_id: str) -> Entry:
    if entry := session.find(message_id, context):
        return entry
    raise message_not_found()


def message_not_found() -> Refusal:
    return Refusal("MESSAGE_NOT_FOUND", "The session has no such message within retention.")


def wrong_state(entry: Entry, needed: str, reason: str = "MESSAGE_NOT_WAITING") -> Refusal:
    state = state_name(entry.head.state)
    return Refusal(
        reason, f"The message is {state}, not {needed}.", state=state, message_id=entry.id
    )


def session_deleted() -> Refusal:
    return Refusal("SESSION_DELETED", "The session was deleted. Use a new session id.")


def request_id_reused() -> Refusal:
    return Refusal(
        "REQUEST_ID_REUSED", "That request id was used for a different request. Use a new one."
    )
