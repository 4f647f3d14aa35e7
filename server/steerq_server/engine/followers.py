"""The sessions that this replica's streams and watches care about."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from steerq_server.rules.context import Key
from steerq_server.rules.session import Change, Session


class Follower(Protocol):
    def observe(self, session: Session, changes: Sequence[Change]) -> None:
        """The session as committed, with the changes that this replica has just made to it.

        Other replicas' changes show only in its state. Neither argument may be kept or modified.
        """


@dataclass(slots=True)
class _Followed:
    revision: int = 0
    followers: set[Follower] = field(default_factory=set)


class Followers:
    def __init__(self) -> None:
        self._followed: OrderedDict[Key, _Followed] = OrderedDict()

    def __contains__(self, key: Key) -> bool:
        return key in self._followed

    def __len__(self) -> int:
        return len(self._followed)

    def add(self, key: Key, follower: Follower) -> None:
        self._followed.setdefault(key, _Followed()).followers.add(follower)

    def discard(self, key: Key, follower: Follower) -> None:
        if followed := self._followed.get(key):
            followed.followers.discard(follower)
            if not followed.followers:
                del self._followed[key]

    def tell(self, session: Session, changes: Sequence[Change]) -> None:
        if followed := self._followed.get(session.key):
            followed.revision = session.revision
            for follower in list(followed.followers):
                follower.observe(session, changes)

    def next_revisions(self, count: int) -> dict[Key, int]:
        """The last revisions seen of the sessions that were asked for longest ago."""
        revisions = {key: each.revision for key, each in islice(self._followed.items(), count)}
        for key in revisions:
            self._followed.move_to_end(key)
        return revisions
