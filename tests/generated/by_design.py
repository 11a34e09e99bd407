"""Where a moved connection differs from TCP by design, as docs/upgrade.md says.

Programs keep clear of these, and of nothing else. Four need no rule here:

- The actor passes no bad pointer, which may give a signal where TCP gives EFAULT.
- Buffers have other sizes, so transfers loop to a count, and the model assumes only the loose
  bounds in state.py.
- An epoll set may be readable and then have no event, so the actor polls it again.
- MSG_PEEK shows 256 KiB at most, and the model peeks at far less.
"""

from program import Step
from state import Process, State, end_of

OUTSIDE_THE_LIBRARY = {"fread", "syscall", "unseen"}
PROCESS_WIDE = {"spawn", "exec", "daemon", "sandbox"}
COPIES = {"_Fork", "clone"}


def may_have_unread(state: State, end: int) -> bool:
    return state.ends[end].unread > 0 or state.is_chatting(end)


def possible_movers(state: State, end: int) -> set[Process]:
    """A close returns before the library has finished with it."""
    return state.holders(end) | set(state.ends[end].closers)


def shared_ends(state: State, process: Process) -> set[int]:
    """The ends that the process may have moved, and that others hold."""
    ends = (end for end in state.ends if process in possible_movers(state, end))
    return {end for end in ends if state.holders(end) - {process}}


def kill_may_lose_bytes(state: State, process: Process) -> bool:
    """Unread bytes outlast the process that moved a connection only if its peer does."""
    for end in shared_ends(state, process):
        peer = state.ends[end ^ 1]
        is_peer_lost = peer.is_closed or peer.has_lost_a_holder or process in possible_movers(state, end ^ 1)
        # And other holders cannot learn what becomes of the bytes that it has written.
        if may_have_unread(state, end ^ 1) or is_peer_lost and may_have_unread(state, end):
            return True
    peers = (end ^ 1 for end in state.ends if process in possible_movers(state, end))
    return any(state.ends[e].has_lost_a_holder and may_have_unread(state, e) for e in peers)


def is_stopped(state: State, end: int) -> bool:
    return any(process.is_stopped for process in possible_movers(state, end))


def is_close_held_up(state: State, end: int) -> bool:
    """A process that was handing the socket to others when it was stopped still keeps it open."""
    return state.ends[end].may_have_copies and is_stopped(state, end) and bool(state.holders(end ^ 1))


def may_reset_overtake(state: State, end: int) -> bool:
    """The last holder closes before the peer has sent a killed mover's unread bytes again."""
    own, peer = state.ends[end], state.ends[end ^ 1]
    return own.has_lost_a_holder and own.unread > 0 and peer.unread > 0


def awaits_stopped_peer(state: State, end: int) -> bool:
    """Only the sender can put unread bytes back on TCP."""
    return may_have_unread(state, end) and is_stopped(state, end ^ 1)


def may_overtake_sdp(state: State, end: int) -> bool:
    """A read that the library cannot see finds these ends of the TCP stream before the bytes."""
    own, peer = state.ends[end], state.ends[end ^ 1]
    return own.is_reset or own.has_shut_reading or peer.has_lost_a_mover and state.has_ended(end)


def may_await_resend(state: State, end: int) -> bool:
    """The peer may have asked for the unread bytes, and have been stopped before it sent them again."""
    has_closed = any(process.is_stopped for process in state.ends[end ^ 1].closers)
    may_be_going_back = is_stopped(state, end) or has_closed or state.ends[end].may_have_copies
    return may_be_going_back and awaits_stopped_peer(state, end)


def awaits_stopped_holder(state: State, step: Step) -> bool:
    """Only the process that moved a connection can give it back to TCP for the others."""
    process = state.actors[step.actor].process
    ends = {end for end in state.ends if process in possible_movers(state, end)}
    others = {end: possible_movers(state, end) - {process} for end in ends}
    if step.verb == "stop":
        calls = ((end_of(call), state.actors[call.actor].process) for call in state.blocked())
        return any(caller in others.get(end, ()) for end, caller in calls)
    concerns_all = step.verb in PROCESS_WIDE or step.word("by") or step.word("how") in COPIES
    ends = process.ends() if concerns_all else {end_of(step)} if step.word("s") else set()
    return any(other.is_stopped for end in ends for other in others.get(end, ()))


def note_copies(state: State, step: Step) -> None:
    ends = state.actors[step.actor].process.ends()
    if not (step.verb in PROCESS_WIDE | {"fork", "pass"} or step.word("by")):
        ends &= {end_of(step)} if step.word("how") in ("syscall", "unseen") else set()
    for end in ends:
        state.ends[end].may_have_copies = True


def forbids(state: State, step: Step) -> bool:
    process, end = state.actors[step.actor].process, end_of(step)
    if awaits_stopped_holder(state, step):
        return True
    if step.verb in ("chat", "urgent") and step.number("peer") in state.actors:
        # Another actor plays the other end, and may be such a holder too.
        answer = Step(step.number("peer"), step.verb, step.arguments).but(s=end ^ 1)
        if awaits_stopped_holder(state, answer):
            return True
    if step.verb == "continue":
        ends = {end_of(call) for call in state.blocked_of(process)}
        return any(state.ends[e].may_be_recalled and awaits_stopped_peer(state, e) for e in ends)
    if step.verb == "kill":
        return kill_may_lose_bytes(state, process)
    if step.verb in ("exec", "exit", "daemon", "sandbox"):
        # The process waits until its unread bytes are back on TCP.
        closed = {e for e, own in state.ends.items() if process in own.closers and own.may_have_copies}
        return any(awaits_stopped_peer(state, e) for e in process.ends() | closed)
    if end not in state.ends:
        return False
    if step.verb == "refused" and state.ends[end ^ 1].is_closed and is_stopped(state, end ^ 1):
        # The peer's socket takes writes until its close is finished.
        return True
    if step.word("how") == "tcp_state" and state.has_ended(end) and is_stopped(state, end ^ 1):
        # Its FIN waits for it, if the connection goes back meanwhile.
        return True
    if step.word("how") == "recvmmsg" and may_lack_poll_error(state, end):
        return True
    if step.word("how") == "unseen" and (may_overtake_sdp(state, end) or is_stopped(state, end ^ 1)):
        return True
    if step.verb in ("recv", "peek", "wait", "state", "ask") and awaits_stopped_peer(state, end):
        # The bytes reach another process, or stdio, once their sender continues.
        is_elsewhere = state.ends[end].was_shared or bool(step.word("by"))
        is_elsewhere |= state.ends[end].may_be_recalled
        return is_elsewhere or step.word("how") in OUTSIDE_THE_LIBRARY
    # To hand on unread bytes from a peer that is gone, the socket is connected to itself.
    return step.word("how") == "addresses" and state.ends[end ^ 1].is_closed


def may_lack_poll_error(state: State, end: int) -> bool:
    """A peer that half-closes and then dies with bytes unread leaves no pending error."""
    peer = state.ends[end ^ 1]
    return peer.closed_by_death and peer.has_shut_writing


def misses_restart(state: State, reader: Step) -> bool:
    """The kernel begins a recvmmsg anew after a stop, and so gives an error before the FIN."""
    return reader.word("how") == "recvmmsg" and not state.is_running(reader)


def blurred_in_write(state: State, end: int) -> tuple[str, ...]:
    """A write just after the peer's death may give ECONNRESET for EPIPE."""
    own, peer = state.ends[end], state.ends[end ^ 1]
    is_vague = peer.closed_by_death and (peer.has_shut_writing or not own.is_reset)
    return ("EPIPE", "SIGPIPE", "ECONNRESET") if is_vague else ()


def blurred_in_read(state: State, end: int) -> tuple[str, ...]:
    """A holder from before the move cannot vouch for the end, once the mover has been killed."""
    return ("EOF", "ECONNRESET") if state.ends[end].has_lost_a_holder else ()
