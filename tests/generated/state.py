"""What the model knows of a program's processes and connections between two steps."""

from dataclasses import dataclass, field

from program import Step

# As in actor/actor.h. Actor 0 only starts the first two.
ACTORS, ENDS = 8, 8

# So many unread bytes have surely reached the reader's socket, surely fit without blocking their
# writer, and surely block it.
ARRIVES, FITS, BLOCKS = 30_000, 150_000, 9_000_000


class Refused(Exception):
    """The step makes no sense here, or its outcome would depend on timing."""


def require(condition: object) -> None:
    if not condition:
        raise Refused


@dataclass
class End:
    """One socket, with the stream that it reads."""

    unread: int = 0
    # The writer was stopped by a full buffer, so only the actors know the count.
    is_count_unknown: bool = False
    is_nonblocking: bool = False
    aborts_on_close: bool = False
    has_shut_writing: bool = False
    has_shut_reading: bool = False
    is_closed: bool = False
    closed_by_death: bool = False
    is_reset: bool = False
    has_error: bool = False
    was_shared: bool = False
    # Its library cannot be sure that no other process has it.
    may_have_copies: bool = False
    # Its peer may have asked for the unread bytes just before it was stopped.
    may_be_recalled: bool = False
    has_lost_a_holder: bool = False
    # A process that may have moved it has been killed.
    has_lost_a_mover: bool = False
    # The processes that have closed it, and whose libraries may not have finished with it.
    closers: list["Process"] = field(default_factory=list)


@dataclass(eq=False)
class Process:
    # Each slot that is open, and whether it closes on exec.
    slots: dict[int, bool] = field(default_factory=dict)
    stdin_slot: int | None = None
    is_stopped: bool = False
    is_sandboxed: bool = False
    had_threads: bool = False
    has_listener: bool = False

    def ends(self) -> set[int]:
        return {slot % ENDS for slot in self.slots}


@dataclass
class Actor:
    process: Process
    is_first_thread: bool = True
    blocked_in: Step | None = None


def end_of(step: Step) -> int:
    return step.number("s") % ENDS


def is_writing(step: Step) -> bool:
    return step.verb == "send" or step.word("for") == "out"


@dataclass
class State:
    actors: dict[int, Actor] = field(
        default_factory=lambda: {1: Actor(Process()), 2: Actor(Process())}
    )
    last_actor: int = 2
    has_listened: bool = False
    ends: dict[int, End] = field(default_factory=dict)

    def holders(self, end: int) -> set[Process]:
        return {actor.process for actor in self.actors.values() if end in actor.process.ends()}

    def threads(self, process: Process) -> list[int]:
        return [name for name, actor in self.actors.items() if actor.process is process]

    def blocked(self) -> list[Step]:
        return [actor.blocked_in for actor in self.actors.values() if actor.blocked_in]

    def blocked_of(self, process: Process) -> list[Step]:
        return [call for call in self.blocked() if self.actors[call.actor].process is process]

    def reader(self, end: int) -> Step | None:
        return next((c for c in self.blocked() if end_of(c) == end and not is_writing(c)), None)

    def writer(self, end: int) -> Step | None:
        calls = (call for call in self.blocked() if is_writing(call) or call.verb == "chat")
        return next((call for call in calls if end_of(call) == end), None)

    def is_chatting(self, end: int) -> bool:
        return any(call.verb == "chat" and end_of(call) == end for call in self.blocked())

    def is_running(self, call: Step) -> bool:
        return not self.actors[call.actor].process.is_stopped

    def has_ended(self, end: int) -> bool:
        """Whether nothing more will come to this end than is unread now."""
        own, peer = self.ends[end], self.ends[end ^ 1]
        return own.is_reset or own.has_shut_reading or peer.has_shut_writing or peer.is_closed

    def backlog(self, end: int) -> int:
        """What stays unread once a blocked reader has had its share."""
        call, unread = self.reader(end), self.ends[end].unread
        if call and call.verb == "recv" and self.is_running(call):
            return 0 if call.number("n") < 0 else max(0, unread - call.number("n"))
        return unread

    def is_surely_asleep(self, call: Step) -> bool:
        """Whether the call has done all that it can, so that ending it has one outcome."""
        if call.verb == "chat":
            return False
        if call.verb == "send":
            return self.backlog(end_of(call) ^ 1) >= BLOCKS
        if call.word("for") == "hangup":
            return not self.has_ended(end_of(call))
        end = end_of(call)
        return not is_writing(call) and not self.ends[end].unread and not self.has_ended(end)
