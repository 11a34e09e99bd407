"""Turns steps into actions for the driver, and refuses a step whose outcome TCP leaves open.

The model knows which calls block and what ends them. It predicts no result: the kernel does that.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from select import POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP
from typing import Literal

import by_design
from program import Step, step
from state import ACTORS, ARRIVES, BLOCKS, ENDS, FITS
from state import Actor, End, Process, Refused, State, end_of, is_writing, require

TAKES_FLAGS = {"send", "sendto", "sendmsg", "sendmmsg"}
TAKES_FLAGS |= {"recv", "recv_chk", "recvfrom", "recvfrom_chk", "recvmsg", "recvmmsg"}
STDIO = {"dprintf", "dprintf_chk", "vdprintf", "fwrite", "fread"}
# After part of one of these has been done, the kernel may drop an error.
DROPS_ERRORS = {"sendmmsg", "sendfile", "sendfile64", "splice"}
SHARES_MEMORY_IMAGE = {"fork", "_Fork", "clone"}
NOT_IN_SANDBOX = {"connect", "fork", "thread", "cancel", "exec", "daemon", "spawn", "storm", "crowd"}
NOT_IN_SANDBOX |= {"listen", "sandbox", "sendfile", "sendfile64", "unseen", "pthread_exit"}
ESTABLISHED, FIN_WAIT2, CLOSE, CLOSE_WAIT = 1, 5, 7, 8

Kind = Literal[
    "command", "result", "asleep", "born", "died", "gone", "interrupt", "signal", "pause"
]


@dataclass(frozen=True)
class Action:
    kind: Kind
    step: Step
    # Words of the result that are left out of the comparison.
    blurred: tuple[str, ...] = ()


class Model:
    def __init__(self) -> None:
        self.state = State()
        self.saved = pickle.dumps(self.state)
        self.steps: list[Step] = []
        self.actions: list[list[Action]] = []
        self.planned: list[Action] = []

    def accepts(self, new: Step) -> bool:
        self.planned = []
        try:
            self.plan(new)
        except Refused:
            self.state = pickle.loads(self.saved)
            return False
        self.saved = pickle.dumps(self.state)
        self.steps.append(new)
        self.actions.append(self.planned)
        return True

    def plan(self, new: Step) -> None:
        require(new.actor in self.state.actors and not by_design.forbids(self.state, new))
        if new.verb not in ("signal", "kill", "stop", "continue", "pause", "join"):
            self.require_able(new)
        by_design.note_copies(self.state, new)
        getattr(self, f"on_{new.verb}")(new)
        self.close_unheld(by_death=False)
        self.collect_finished()

    def require_able(self, new: Step) -> None:
        require(new.actor in self.state.actors)
        process = self.process(new)
        require(not self.state.actors[new.actor].blocked_in and not process.is_stopped)
        require(new.verb == "connect" or not new.word("s") or new.number("s") in process.slots)
        if process.is_sandboxed:
            require(not {new.verb, new.word("how")} & NOT_IN_SANDBOX and not new.word("by"))
        if new.word("by"):
            # A SIGCHLD that this thread blocks wakes another, which may cut MSG_WAITALL short.
            require(all("waitall" not in c.word("flag") for c in self.state.blocked_of(process)))
        if {new.word("by"), new.word("how")} & {"_Fork", "clone"}:
            # These leave the C library's locks as other threads held them.
            require(not process.had_threads)

    def process(self, of: Step) -> Process:
        return self.state.actors[of.actor].process

    def pair(self, of: Step) -> tuple[End, End]:
        return self.state.ends[end_of(of)], self.state.ends[end_of(of) ^ 1]

    def emit(self, kind: Kind, about: Step, blurred: Iterable[str] = ()) -> None:
        self.planned.append(Action(kind, about, tuple(blurred)))

    def call(self, about: Step, blurred: Iterable[str] = ()) -> None:
        self.emit("command", about)
        self.emit("result", about, blurred)

    on_limit = on_crowd = call

    # Calls that may block

    def begin(self, call: Step) -> None:
        self.state.actors[call.actor].blocked_in = call
        if self.is_finished(call):
            self.emit("command", call)
            return
        # A child, or stdio, holds descriptors that the model does not know.
        require(not call.word("by") and call.word("how") not in STDIO | {"unseen"})
        self.emit("command", call.but(blocks=1))
        self.emit("asleep", call)

    def is_finished(self, call: Step) -> bool:
        state, end, own = self.state, end_of(call), self.pair(call)[0]
        if call.verb == "chat":
            return False
        if is_writing(call):
            room = FITS if call.verb == "send" else 0
            return own.is_reset or own.has_shut_writing or state.backlog(end ^ 1) <= room
        if call.word("for") == "hangup":
            return own.is_reset or state.has_ended(end) and own.unread <= ARRIVES
        wanted = call.number("n") if call.verb == "recv" else 1
        return state.has_ended(end) or 0 <= wanted <= own.unread

    def collect_finished(self) -> None:
        # Writers come first, since their backlog counts on the reader being blocked.
        for call in sorted(self.state.blocked(), key=lambda call: not is_writing(call)):
            if self.state.is_running(call) and self.is_finished(call):
                self.collect(call)

    def collect(self, call: Step) -> None:
        own, blurred = self.pair(call)[0], list[str]()
        self.state.actors[call.actor].blocked_in = None
        if call.verb == "send":
            own.has_error = False
            blurred += by_design.blurred_in_write(self.state, end_of(call))
        if call.verb == "recv":
            wanted = call.number("n") or own.unread
            if own.is_reset and own.is_count_unknown:
                blurred = ["complete", "cut"]
            if call.word("how") == "recvmmsg":
                blurred.append("short")
            blurred += by_design.blurred_in_read(self.state, end_of(call))
            if 0 <= wanted <= own.unread:
                own.unread -= wanted
            else:
                own.unread = 0
                # A reader that has had the FIN sees the end of the stream, and leaves the error.
                own.has_error &= self.pair(call)[1].has_shut_writing
            own.is_count_unknown &= own.is_reset
        self.emit("result", call, blurred)

    def checked_transfer(self, call: Step) -> Step:
        own, how, flag = self.pair(call)[0], call.word("how"), call.word("flag")
        require(not flag or how in TAKES_FLAGS)
        if by := call.word("by"):
            closes_on_exec = self.process(call).slots[call.number("s")]
            require(by in SHARES_MEMORY_IMAGE | {"adddup2"} or not closes_on_exec)
        if not own.is_nonblocking and flag != "dontwait":
            return call.but(via="")
        require(how not in STDIO | {"unseen"} and "waitall" not in flag)
        return call.but(via=call.word("via") or "poll")

    def add_unread(self, call: Step, count: int) -> None:
        end, (own, peer) = end_of(call), self.pair(call)
        require(not self.state.writer(end) and not peer.is_count_unknown)
        require(not (own.is_reset or own.has_shut_writing or peer.is_closed))
        require(not peer.has_shut_reading and self.state.backlog(end ^ 1) <= FITS)
        peer.unread += count

    def on_send(self, call: Step) -> None:
        self.add_unread(call, call.number("n"))
        if reader := self.state.reader(end_of(call) ^ 1):
            require(self.state.is_running(reader) or self.pair(call)[1].unread <= FITS)
        self.begin(self.checked_transfer(call))

    def on_storm(self, call: Step) -> None:
        self.add_unread(call, call.number("n"))
        require(self.pair(call)[1].unread <= ARRIVES)
        self.call(self.checked_transfer(call))

    def on_fill(self, call: Step) -> None:
        require(not self.state.reader(end_of(call) ^ 1))
        self.add_unread(call, BLOCKS)
        self.pair(call)[1].is_count_unknown = True
        self.call(call)

    def on_recv(self, call: Step) -> None:
        end, own, wanted = end_of(call), self.pair(call)[0], call.number("n")
        require(not self.state.reader(end))
        if wanted == 0:
            require(own.is_count_unknown and not self.state.has_ended(end))
        elif own.is_count_unknown:
            require(wanted < 0 and self.state.has_ended(end))
        if own.is_reset and call.word("how") == "recvmmsg":
            # It reports an error before the bytes, or the FIN, that came first.
            require(not own.unread)
            self.await_reset(call)
            own.has_error = False
        self.begin(self.checked_transfer(call))

    def on_wait(self, call: Step) -> None:
        end, via = end_of(call), call.word("via")
        require(not (self.state.writer(end) if is_writing(call) else self.state.reader(end)))
        require(via != "edge")
        if call.word("for") == "hangup":
            require(via not in ("select", "pselect", "level"))
            require(self.pair(call)[0].unread <= ARRIVES)
        self.begin(call)

    def on_chat(self, call: Step) -> None:
        other = Step(call.number("peer"), "chat", call.arguments).but(s=end_of(call) ^ 1, answers=1)
        self.require_able(other)
        require(other.actor != call.actor)
        sides = []
        for side in (call, other):
            self.require_quiet(side)
            self.add_unread(side, 0)
            # The actor takes the rest of the line from `via` on.
            sides.append(side.but(via="").but(via=self.checked_transfer(side).word("via")))
        for side in sides:
            self.emit("command", side)
            self.state.actors[side.actor].blocked_in = side
        if not call.number("background"):
            self.on_join(call)

    def on_join(self, call: Step) -> None:
        """Waits for a chat that went on while other steps were taken."""
        own = self.state.actors[call.actor].blocked_in
        other = own and own.verb == "chat" and self.state.reader(end_of(own) ^ 1)
        if not own or not other:
            raise Refused
        for side in (own, other):
            require(self.state.is_running(side))
            self.state.actors[side.actor].blocked_in = None
            self.emit("result", side)

    def on_urgent(self, call: Step) -> None:
        other = step(call.number("peer"), "urgent", s=end_of(call) ^ 1, via="poll")
        self.require_able(other)
        self.require_quiet(other)
        self.add_unread(call, 0)
        self.call(call.but(how="send"))
        self.call(other)
        # Reading on takes the urgent byte's place out of the queue.
        self.call(step(call.actor, "send", s=call.word("s"), n=1, how="send"))
        self.call(step(other.actor, "recv", s=other.word("s"), n=1, how="recv", via="poll"))

    # Calls that only look

    def require_quiet(self, call: Step) -> None:
        end = end_of(call)
        require(not self.pair(call)[0].unread and not self.state.reader(end))
        require(not self.state.has_ended(end))

    def require_settled(self, call: Step) -> None:
        end, own = end_of(call), self.pair(call)[0]
        require(not self.state.reader(end) and not self.state.writer(end))
        require(own.unread <= ARRIVES and not own.is_count_unknown)

    def on_idle(self, call: Step) -> None:
        self.require_quiet(call)
        require(call.word("via") != "edge")
        self.call(call)

    def on_peek(self, call: Step) -> None:
        self.require_settled(call)
        require(0 < call.number("n") <= self.pair(call)[0].unread)
        self.call(call)

    def on_state(self, call: Step) -> None:
        self.require_settled(call)
        (own, peer), has_ended = self.pair(call), self.state.has_ended(end_of(call))
        require(call.word("via") not in ("level", "edge"))
        must = POLLIN * bool(own.unread or has_ended) | POLLRDHUP * has_ended
        must |= POLLHUP * (own.is_reset or has_ended and own.has_shut_writing)
        ignore = POLLERR * by_design.may_lack_poll_error(self.state, end_of(call))
        must |= POLLERR * own.has_error & ~ignore
        is_writable = own.is_reset or own.has_shut_writing or not peer.unread
        must |= POLLOUT * is_writable
        if "select" in call.word("via"):
            must &= POLLIN | POLLOUT
        self.call(call.but(must=must, ignore=ignore | POLLOUT * (not is_writable)))

    def on_ask(self, call: Step) -> None:
        self.require_settled(call)
        (own, peer), how, must = self.pair(call), call.word("how"), 0
        has_fin = peer.has_shut_writing or peer.is_closed
        if own.is_reset:
            self.await_reset(call)
        elif how == "addresses":
            require(not (has_fin and own.has_shut_writing))
        if how == "error":
            require(not by_design.may_lack_poll_error(self.state, end_of(call)))
            own.has_error = False
        elif how == "unread":
            must = own.unread
        elif how == "unsent":
            require(not peer.unread and not own.is_reset)
        elif how == "tcp_state":
            require(peer.unread <= ARRIVES)
            states = [[ESTABLISHED, CLOSE_WAIT], [FIN_WAIT2, CLOSE]]
            must = CLOSE if own.is_reset else states[own.has_shut_writing][has_fin]
        self.call(call.but(must=must))

    def await_reset(self, call: Step) -> None:
        is_sure = not by_design.may_lack_poll_error(self.state, end_of(call))
        must = POLLHUP | POLLERR * (self.pair(call)[0].has_error and is_sure)
        self.call(step(call.actor, "state", s=call.word("s"), via="poll", must=must, ignore=~must))

    def on_refused(self, call: Step) -> None:
        end, (own, peer) = end_of(call), self.pair(call)
        require(own.is_reset or own.has_shut_writing or peer.is_closed)
        require(not self.state.reader(end) and not self.state.writer(end))
        require(own.is_reset or own.has_shut_writing or own.unread <= ARRIVES)
        if own.is_reset and own.has_shut_writing:
            self.await_reset(call)
        self.call(self.checked_transfer(call), by_design.blurred_in_write(self.state, end))
        own.is_reset |= not own.has_shut_writing
        own.has_error = False

    # Descriptors

    def on_connect(self, call: Step) -> None:
        end = call.number("s")
        require(end % 2 == 0 and end < ENDS and end not in self.state.ends)
        server = Step(call.number("peer"), "connect", call.arguments).but(s=end + 1)
        self.require_able(server)
        if call.number("lasting"):
            require(self.process(server).has_listener and not call.word("ip"))
        else:
            self.call(replace(server, verb="listen"))
        self.call(call)
        self.call(replace(server, verb="accept"))
        for side in (call, server):
            self.process(side).slots[side.number("s")] = bool(call.number("cloexec"))
        self.state.ends[end] = End(is_nonblocking=call.word("how") == "nonblocking")
        self.state.ends[end + 1] = End()

    def on_listen(self, call: Step) -> None:
        """Makes the listener that lasts, and that children and programs inherit."""
        require(not self.state.has_listened)
        self.state.has_listened = self.process(call).has_listener = True
        self.call(call.but(lasting=1))

    def on_dup(self, call: Step) -> None:
        process, copy = self.process(call), call.number("s") ^ ENDS
        require(copy not in process.slots)
        process.slots[copy] = call.word("how") in ("dup3", "fcntl")
        if call.word("how") == "stdin":
            require(process.stdin_slot is None)
            process.stdin_slot = copy
            self.pair(call)[0].was_shared = True
        self.call(call)

    def on_pass(self, call: Step) -> None:
        taking = step(call.number("peer"), "take", s=call.word("s"))
        self.require_able(taking.but(s=""))
        require(call.number("s") not in self.process(taking).slots)
        self.process(taking).slots[call.number("s")] = False
        self.pair(call)[0].was_shared = True
        self.call(replace(call, verb="give"))
        self.call(taking)

    def on_set(self, call: Step) -> None:
        end, own, process = end_of(call), self.pair(call)[0], self.process(call)
        how, is_on = call.word("how"), bool(call.number("on"))
        if how in ("nonblock", "fionbio"):
            require(not self.state.reader(end) and not self.state.writer(end))
            own.is_nonblocking = is_on
        elif how in ("cloexec", "fioclex"):
            require(call.number("s") != process.stdin_slot)
            process.slots[call.number("s")] = is_on
        elif how == "linger0":
            own.aborts_on_close = is_on
        self.call(call)

    def on_shutdown(self, call: Step) -> None:
        end, (own, peer) = end_of(call), self.pair(call)
        # Once both ends have finished, whether the call fails is a matter of time.
        require(not self.state.is_chatting(end))
        require(not own.is_reset and not (own.has_shut_writing and self.state.has_ended(end)))
        if call.word("how") != "write":
            require(not own.unread)
            own.has_shut_reading = True
        if call.word("how") != "read":
            if (writer := self.state.writer(end)) and writer.verb == "send":
                require(self.state.is_surely_asleep(writer))
                require(writer.word("how") not in DROPS_ERRORS)
                peer.is_count_unknown = True
            own.has_shut_writing = True
        self.call(call)

    def drop_slot(self, call: Step) -> None:
        process, slot = self.process(call), call.number("s")
        blocked = self.state.blocked_of(process)
        require(slot in process.slots and all(other.number("s") != slot for other in blocked))
        require(call.word("how") != "closefrom" or not blocked)
        del process.slots[slot]
        self.pair(call)[0].closers.append(process)
        if process.stdin_slot == slot:
            process.stdin_slot = None

    def on_close(self, call: Step) -> None:
        self.drop_slot(call)
        self.call(call)

    def close_unheld(self, by_death: bool) -> None:
        state = self.state
        for end, own in state.ends.items():
            if own.is_closed or state.holders(end):
                continue
            require(not by_design.is_close_held_up(state, end))
            require(not by_design.may_reset_overtake(state, end))
            own.is_closed, own.closed_by_death = True, by_death
            peer = state.ends[end ^ 1]
            if not (own.unread or own.aborts_on_close) or not state.holders(end ^ 1):
                continue
            if own.has_shut_writing:
                # The peer's error depends on whether it has had the FIN.
                require(peer.unread <= ARRIVES and not peer.has_shut_writing)
            reader, writer = state.reader(end ^ 1), state.writer(end ^ 1)
            if writer and writer.verb == "send":
                # Only one call gets the error.
                require(not reader and state.is_surely_asleep(writer))
                require(writer.word("how") not in DROPS_ERRORS)
            if reader and (not state.is_running(reader) or reader.word("how") == "recvmmsg"):
                require(not peer.unread)
                require(not (own.has_shut_writing and by_design.misses_restart(state, reader)))
            peer.is_reset = peer.has_error = True
            peer.is_count_unknown |= peer.unread > ARRIVES

    # Threads and processes

    def add_actor(self, call: Step, actor: Actor) -> None:
        name = call.number("new")
        require(self.state.last_actor < name < ACTORS)
        self.state.actors[name], self.state.last_actor = actor, name
        self.call(call)
        self.emit("born", Step(name, call.verb))

    def on_fork(self, call: Step) -> None:
        parent = self.process(call)
        for end in parent.ends():
            self.state.ends[end].was_shared = True
        self.add_actor(call, Actor(replace(parent, slots=dict(parent.slots))))

    def on_thread(self, call: Step) -> None:
        self.process(call).had_threads = True
        self.add_actor(call, Actor(self.process(call), is_first_thread=False))

    def on_cancel(self, call: Step) -> None:
        target = self.state.actors.get(call.number("thread"))
        if not target or not target.blocked_in:
            raise Refused
        require(target.process is self.process(call) and not target.is_first_thread)
        require(not is_writing(target.blocked_in) and target.blocked_in.word("how") != "syscall")
        require(self.state.is_surely_asleep(target.blocked_in))
        self.call(call)
        self.emit("result", target.blocked_in)
        del self.state.actors[call.number("thread")]

    def on_spawn(self, call: Step) -> None:
        self.call(replace(call, verb="nothing"))

    def on_user(self, call: Step) -> None:
        # The C library signals every thread, which cuts MSG_WAITALL short.
        require(all("waitall" not in c.word("flag") for c in self.state.blocked()))
        self.call(call)

    def on_sandbox(self, call: Step) -> None:
        self.process(call).is_sandboxed = True
        self.call(call)

    def end_threads(self, process: Process, but: int | None = None) -> None:
        for call in self.state.blocked_of(process):
            require(call.verb == "wait" or self.state.is_surely_asleep(call))
            if call.verb == "send":
                # Nobody knows where another holder would go on.
                require(but is None and len(self.state.holders(end_of(call))) == 1)
                self.pair(call)[1].is_count_unknown = True
        for name in self.state.threads(process):
            if name != but:
                del self.state.actors[name]

    def on_exec(self, call: Step) -> None:
        process = self.process(call)
        if call.number("fails"):
            self.call(call)
            return
        self.end_threads(process, but=call.actor)
        self.state.actors[call.actor].is_first_thread, process.had_threads = True, False
        process.slots = {slot: False for slot, closes in process.slots.items() if not closes}
        self.emit("command", call)
        self.emit("born", call)
        self.close_unheld(by_death=True)

    def on_daemon(self, call: Step) -> None:
        self.end_threads(self.process(call), but=call.actor)
        self.state.actors[call.actor].is_first_thread = True
        self.emit("command", call)
        self.emit("died", call)
        self.emit("born", call)

    def on_exit(self, call: Step) -> None:
        self.emit("command", call)
        if call.word("how") == "pthread_exit" and len(self.state.threads(self.process(call))) > 1:
            del self.state.actors[call.actor]
            self.emit("gone", call)
        else:
            self.die(call)

    def on_kill(self, call: Step) -> None:
        require(call.word("how") == "SIGKILL" or not self.process(call).is_stopped)
        for end in by_design.shared_ends(self.state, self.process(call)):
            self.state.ends[end].has_lost_a_holder = True
        for end, own in self.state.ends.items():
            own.has_lost_a_mover |= self.process(call) in by_design.possible_movers(self.state, end)
        self.emit("signal", call)
        self.die(call)

    def die(self, call: Step) -> None:
        self.process(call).is_stopped = False
        self.end_threads(self.process(call))
        self.emit("died", call)
        self.close_unheld(by_death=True)

    def on_stop(self, call: Step) -> None:
        process = self.process(call)
        require(not process.is_stopped)
        for blocked in self.state.blocked_of(process):
            if blocked.verb != "chat":
                require(not is_writing(blocked) and self.state.is_surely_asleep(blocked))
        process.is_stopped = True
        for end, own in self.state.ends.items():
            own.may_be_recalled |= by_design.may_await_resend(self.state, end)
        closed = (end for end, own in self.state.ends.items() if own.is_closed)
        require(not any(by_design.is_close_held_up(self.state, end) for end in closed))
        self.emit("signal", call.but(how="SIGSTOP"))

    def on_continue(self, call: Step) -> None:
        require(self.process(call).is_stopped)
        self.process(call).is_stopped = False
        self.emit("signal", call.but(how="SIGCONT"))

    def on_pause(self, call: Step) -> None:
        self.emit("pause", call)

    def on_signal(self, call: Step) -> None:
        actor, does = self.state.actors[call.actor], call.word("does")
        blocked = actor.blocked_in
        require(not actor.process.is_stopped and (blocked or does != "jump"))
        if blocked and blocked.verb == "chat":
            require(call.number("restart") and does != "jump" and not blocked.word("via"))
        else:
            require(not blocked or self.state.is_surely_asleep(blocked))
        if does == "send":
            require(call.number("s") in actor.process.slots)
            self.add_unread(call, call.number("n"))
            require(self.pair(call)[1].unread <= ARRIVES)
            call = self.checked_transfer(call)
        elif does == "close":
            self.drop_slot(call)
        if blocked and does in ("send", "close"):
            # The handler must not also end the call in another way.
            require(end_of(blocked) != end_of(call) ^ 1)
        is_sending = blocked is not None and blocked.verb == "send"
        if blocked and blocked.verb != "chat":
            # SIGCONT or a change of user may have woken it, and a signal between two calls ends none.
            self.emit("asleep", blocked.but(again=1))
        self.emit("interrupt", call.but(repeats=int(is_sending)))
        if not blocked or blocked.verb == "chat":
            return
        if is_sending:
            require(does != "jump" and not call.number("restart"))
            self.pair(blocked)[1].is_count_unknown = True
        if does == "jump" or not call.number("restart") or blocked.word("via"):
            actor.blocked_in = None
            self.emit("result", blocked)
        else:
            self.emit("asleep", blocked.but(again=1))


def planned(steps: Iterable[Step]) -> Model:
    """The model after those of the steps that it accepts."""
    model = Model()
    for each in steps:
        model.accepts(each)
    return model
