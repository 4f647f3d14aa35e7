"""Who may do what. Anything that is not in the table is denied."""

from enum import StrEnum

from steerq_server.rules.callers import DEFAULT_TENANT, Caller, Kind, Principal, Role
from steerq_server.rules.errors import Refusal
from steerq_server.rules.session import Session


class Action(StrEnum):
    """Each value completes the sentence "You may not ..."."""

    READ = "read or watch this session"
    READ_OWN = "read messages in this session"
    ENQUEUE = "send to this session"
    STEER = "steer this session"
    INTERRUPT = "interrupt this session"
    UPLOAD = "upload to this session"
    CHANGE_OWN = "edit or cancel messages in this session"
    APPEND = "append to messages in this session"
    REWORK = "merge or unpark messages in this session"
    CONTROL = "control this session's queue or run"
    MANAGE = "configure or delete this session, or resume its run"
    HOLD_RUNS = "hold runs"
    LIST_SESSIONS = "list sessions"
    KEEP_PREFERENCES = "have preferences; name a user as the actor"
    SET_KIND = "set a message's kind"
    CHANGE_SETTINGS = "change the settings; that takes an admin of the default tenant"


_SYSTEM = frozenset({Action.ENQUEUE, Action.UPLOAD, Action.READ_OWN, Action.CHANGE_OWN})
_AGENT = _SYSTEM | {Action.STEER}
_MEMBER = _AGENT | {Action.READ, Action.INTERRUPT, Action.APPEND, Action.REWORK, Action.CONTROL}
# A user for whom a backend is about to send a session's first message.
_FOUNDER = frozenset({Action.ENQUEUE, Action.APPEND, Action.STEER, Action.INTERRUPT, Action.UPLOAD})

_IN_ANY_SESSION: dict[Kind, frozenset[Action]] = {
    Kind.USER: frozenset(),
    Kind.SYSTEM: _SYSTEM,
    Kind.AGENT: _AGENT,
    Kind.RUNTIME: frozenset({Action.READ, Action.READ_OWN, Action.HOLD_RUNS}),
    Kind.OPERATOR: _MEMBER | {Action.MANAGE, Action.HOLD_RUNS},
}
_OUTSIDE_SESSIONS: dict[Kind, frozenset[Action]] = {
    Kind.USER: frozenset({Action.LIST_SESSIONS, Action.KEEP_PREFERENCES}),
    Kind.SYSTEM: frozenset(),
    Kind.AGENT: frozenset(),
    Kind.RUNTIME: frozenset({Action.LIST_SESSIONS, Action.HOLD_RUNS}),
    Kind.OPERATOR: frozenset({Action.LIST_SESSIONS, Action.KEEP_PREFERENCES, Action.HOLD_RUNS}),
}


def rights(caller: Caller, session: Session) -> frozenset[Action]:
    if caller.kind is Kind.USER:
        config = session.config
        owner = config.owner
        if owner and (
            caller.name == owner or caller.name in config.members or "*" in config.members
        ):
            return _MEMBER
        if session.is_unclaimed and caller.principal.is_backend:
            return _FOUNDER
    elif caller.task_id and caller.task_id == session.config.parent_task_id:
        return _MEMBER
    return _IN_ANY_SESSION[caller.kind]


def authorize(caller: Caller, action: Action, session: Session) -> None:
    if action not in rights(caller, session):
        raise denied(action)


def authorize_outside_sessions(caller: Caller, action: Action) -> None:
    if action not in _OUTSIDE_SESSIONS[caller.kind]:
        raise denied(action)


def may_change_settings(principal: Principal) -> bool:
    return principal.role is Role.ADMIN and principal.tenant == DEFAULT_TENANT


def visible(caller: Caller, action: Action, session: Session) -> bool:
    """Authorizes a read. False means that the session must read as empty."""
    if caller.kind is Kind.USER and session.is_unclaimed:
        return False
    authorize(caller, action, session)
    return not session.deleted_at


def denied(action: Action) -> Refusal:
    return Refusal("PERMISSION_DENIED", f"You may not {action}.")
