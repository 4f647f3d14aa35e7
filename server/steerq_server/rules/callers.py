"""Who is asking: a token, and the actor that it speaks for."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import lru_cache

from steerq.v1.message_pb2 import SYSTEM_SERVER, SYSTEM_WORKFLOW, Actor, Message
from steerq_server.rules.errors import Refusal, invalid
from steerq_server.rules.validation import check_optional_id, check_user_id

DEFAULT_TENANT = "default"


class Role(StrEnum):
    USER = auto()
    RUNTIME = auto()
    SERVICE = auto()
    ADMIN = auto()


class Kind(StrEnum):
    USER = auto()
    AGENT = auto()
    SYSTEM = auto()
    OPERATOR = auto()
    RUNTIME = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Principal:
    """What a token says of its bearer."""

    token_id: str
    tenant: str
    subject: str
    role: Role

    @property
    def is_backend(self) -> bool:
        return self.role in (Role.SERVICE, Role.ADMIN)


@dataclass(slots=True)
class Caller:
    principal: Principal
    kind: Kind
    name: str  # What a message records as queued_by.
    task_id: str = ""
    session_id: str = ""
    # Scopes request ids and uploads. No id has a line break, so no two actors share one.
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        agent = f"\n{self.task_id}\n{self.session_id}" if self.kind is Kind.AGENT else ""
        self.identity = self.name + agent

    @property
    def is_person(self) -> bool:
        return self.kind is Kind.USER or self.kind is Kind.OPERATOR

    def sent(self, message: Message) -> bool:
        return (
            message.queued_by == self.name
            and message.sender_task_id == self.task_id
            and message.sender_session_id == self.session_id
        )


_OWN_KIND = {Role.USER: Kind.USER, Role.RUNTIME: Kind.RUNTIME}
_SYSTEM_NAMES = {SYSTEM_WORKFLOW: "workflow", SYSTEM_SERVER: "server"}


@lru_cache(maxsize=4096)
def as_itself(principal: Principal) -> Caller:
    return Caller(principal, _OWN_KIND.get(principal.role, Kind.OPERATOR), principal.subject)


def as_actor(principal: Principal, actor: Actor) -> Caller:
    match actor.WhichOneof("who"):
        case None:
            return as_itself(principal)
        case "user":
            caller = Caller(principal, Kind.USER, check_user_id("actor.user", actor.user))
            allowed = principal.role is Role.USER and actor.user == principal.subject
        case "agent":
            task_id = check_optional_id("actor.agent.task_id", actor.agent.task_id)
            session_id = check_optional_id("actor.agent.session_id", actor.agent.session_id)
            caller = Caller(principal, Kind.AGENT, "agent", task_id, session_id)
            allowed = principal.role is Role.RUNTIME
        case _:
            if actor.system not in _SYSTEM_NAMES:
                raise invalid("actor.system", "must be workflow or server")
            caller = Caller(principal, Kind.SYSTEM, _SYSTEM_NAMES[actor.system])
            allowed = False
    if not (allowed or principal.is_backend):
        raise Refusal(
            "PERMISSION_DENIED", f"A {principal.role} token may not act as that {caller.kind}."
        )
    return caller
