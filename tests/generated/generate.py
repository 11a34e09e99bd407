"""Makes the program of a seed, by proposing steps until the model has accepted enough."""

import random

from model import TAKES_FLAGS, Model
from program import Program, Step, step
from state import ARRIVES, BLOCKS, ENDS, end_of

WRITES = "write send sendto writev pwritev2 pwritev64v2 sendmsg sendmmsg sendfile sendfile64 splice"
READS = "read read_chk recv recv_chk recvfrom recvfrom_chk readv preadv2 preadv64v2"
READS += " recvmsg recvmmsg splice"
WAITS = "poll ppoll poll_chk ppoll_chk select pselect level level edge edge edge"
WAITS += " epoll epoll_pwait epoll_pwait2 oneshot nested"
CHILDREN = "fork _Fork clone vfork fork+exec posix_spawn posix_spawnp system popen"
EXECS = "execv execvp execve execvpe execveat fexecve execl execlp execle"
OPTIONS = "nonblock nonblock fionbio cloexec fioclex linger0 linger0"
OPTIONS += " keepalive timestamp rcvlowat inq user_timeout"

# Each program uses the common verbs, and a random part of the rest, so that it meets those often.
COMMON = {"send": 12, "recv": 14, "chat": 5, "join": 4, "connect": 1, "refused": 3, "continue": 4}
OPTIONAL = {
    **{"wait": 6, "state": 5, "ask": 5, "peek": 4, "idle": 1, "fill": 2, "urgent": 2, "storm": 1},
    **{"close": 3, "shutdown": 2, "dup": 2, "pass": 1, "set": 4, "crowd": 0.3, "listen": 3},
    **{"thread": 3, "cancel": 1.5, "fork": 3, "spawn": 2, "exec": 1.5, "exit": 1.5, "daemon": 0.5},
    **{"signal": 6, "kill": 1.5, "stop": 2, "pause": 1, "limit": 2, "user": 0.5, "sandbox": 0.7},
}

# Steps that a verb needs, or that make it meet something. "sleep" is a read that blocks.
PRELUDES = {
    "cancel": ["thread sleep"],
    "signal": ["", "sleep", "sleep", "flood"],
    "close": ["", "sleep", "send", "send sleep", "flood"],
    "kill": ["", "sleep", "send", "send sleep", "flood"],
    "exit": ["", "sleep", "send", "fork send", "flood"],
    "shutdown": ["", "sleep", "send", "flood"],
    "exec": ["", "send"],
    "stop": ["", "send"],
    "pause": ["", "send"],
}


class Proposer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.model = Model()
        self.weights = COMMON | {verb: w for verb, w in OPTIONAL.items() if self.chance(0.45)}
        # How often a transfer takes a way that sends the connection back to TCP.
        self.leaving = self.random.choice([0, 0, 0.08, 0.25])
        self.long_pauses = int(self.chance(0.3))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, words: str) -> str:
        return self.random.choice(words.split())

    def maybe(self, probability: float, words: str = "1") -> str:
        return self.one_of(words) if self.chance(probability) else ""

    def size(self) -> int:
        if self.chance(0.08):
            return BLOCKS + self.random.randrange(1_000_000, 2_000_000)
        return self.random.randint(1, int(self.one_of("1 100 100 5000 5000 30000 140000 2500000")))

    def transfer(self, base: Step, size: int, ways: tuple[str, str], flags: str) -> Step:
        how = self.one_of(ways[self.chance(self.leaving / 2)])
        by = self.maybe(self.leaving, CHILDREN + " adddup2")
        return base.but(
            n=size,
            how=how,
            flag=self.maybe(0.6, flags) if how in TAKES_FLAGS else "",
            via=self.one_of(WAITS),
            piece=max(size, 100_000 * (size <= 0)) // self.random.randint(2, 200) + 1
            if self.chance(0.3)
            else "",
            by=by,
            plain=self.maybe(0.5) if by else "",
        )

    def holder(self, slot: int) -> int:
        actors = self.model.state.actors
        names = [name for name, actor in actors.items() if slot in actor.process.slots]
        return self.random.choice(names or [0])

    def propose(self, verb: str) -> Step:
        state, pick = self.model.state, self.one_of
        actor = self.random.choice(list(state.actors))
        other = self.random.choice(list(state.actors))
        if (blocked := state.blocked()) and self.chance(0.7):
            busy = self.random.choice(blocked).actor
            other = busy if verb == "cancel" else other
            actor = busy if verb in ("signal", "join") else actor
        bare = step(actor, verb)
        on = bare.but(s=self.random.choice(list(state.actors[actor].process.slots) or [0]))
        unread = state.ends[end_of(on)].unread if end_of(on) in state.ends else 0
        match verb:
            case "connect":
                how, ip, cloexec = self.maybe(0.3, "nonblocking"), self.maybe(0.2, "6"), self.maybe(0.4)
                peer = other if self.chance(0.2) else 2 if actor == 1 else 1
                if state.has_listened and self.chance(0.8):
                    bare, peer, ip = bare.but(lasting=1), other, ""
                return bare.but(s=len(state.ends), peer=peer, how=how, ip=ip, cloexec=cloexec)
            case "sleep":
                sleeper = self.propose(pick("recv recv recv wait"))
                if sleeper.verb == "wait":
                    return sleeper.but(**{"for": "in"})
                end = state.ends.get(end_of(sleeper))
                return sleeper.but(n=(end.unread if end else 0) + self.random.randint(1, 5000))
            case "flood":
                return self.propose("send").but(n=BLOCKS + 1_000_000, piece="")
            case "send":
                ways = WRITES, "syscall dprintf dprintf_chk vdprintf fwrite"
                return self.transfer(on, self.size(), ways, "dontwait dontwait nosignal eor")
            case "recv":
                part = self.random.randint(1, max(unread, 1))
                size = self.random.choice([unread, unread, unread, part, self.size(), 0, -1])
                if size < 0 and end_of(on) in state.ends and not state.has_ended(end_of(on)):
                    size = -1 if self.chance(0.2) else unread
                ways = READS, "syscall syscall fread fread fread unseen"
                if end_of(on) in state.ends and state.has_ended(end_of(on)):
                    ways = READS + " unseen unseen", "syscall fread fread unseen unseen unseen"
                flags = "dontwait dontwait waitall waitall trunc trunc+waitall"
                return self.transfer(on, size, ways, flags)
            case "chat":
                peer, rounds = self.holder(end_of(on) ^ 1), pick("3 20 49 60 150 300")
                size = int(pick("1 200 6000 200000" if int(rounds) <= 20 else "1 200 200 6000"))
                chat = on.but(peer=peer, rounds=rounds, n=size, via=pick(WAITS))
                return chat.but(background=self.maybe(0.6 if len(state.actors) > 2 else 0.1))
            case "refused":
                how = pick(WRITES)
                return on.but(how=how, flag=self.maybe(0.5, "nosignal") if how in TAKES_FLAGS else "")
            case "wait":
                return on.but(via=pick(WAITS), **{"for": pick("in in out hangup")})
            case "state":
                return on.but(via=pick(WAITS))
            case "ask":
                return on.but(how=pick("unread unread unsent tcp_state error addresses flags"))
            case "peek":
                size = self.random.randint(1, max(1, min(unread, ARRIVES)))
                flag = self.maybe(0.5, "waitall dontwait")
                return on.but(n=size, how=pick("recv recvfrom recvmsg"), flag=flag)
            case "idle":
                if self.chance(0.5):
                    return on.but(via=pick(WAITS))
                return on.but(how=pick(READS), flag=self.maybe(0.5, "dontwait waitall"))
            case "fill":
                return on.but(how=pick("send sendmsg"))
            case "urgent":
                return on.but(peer=self.holder(end_of(on) ^ 1))
            case "storm":
                return on.but(n=pick("20 150"), how=pick("malloc poll"))
            case "close":
                return on.but(how=pick("close close dup2 syscall close_range closefrom fclose"))
            case "shutdown":
                return on.but(how=pick("write write write read both"))
            case "dup":
                return on.but(how=pick("dup dup2 dup3 fcntl stdin"))
            case "pass":
                return on.but(peer=other)
            case "set":
                return on.but(how=pick(OPTIONS), on=pick("0 1 1"))
            case "crowd":
                return bare.but(n=pick("10 80"))
            case "thread":
                return bare.but(new=state.last_actor + 1)
            case "fork":
                return bare.but(new=state.last_actor + 1, how=self.maybe(0.2, "_Fork"))
            case "cancel":
                return bare.but(thread=other)
            case "spawn":
                return bare.but(by=pick(CHILDREN), plain=self.maybe(0.5))
            case "exec":
                return bare.but(how=pick(EXECS), plain=self.maybe(0.4), fails=self.maybe(0.25))
            case "exit":
                return bare.but(how=pick("exit _exit _Exit quick_exit pthread_exit pthread_exit"))
            case "kill":
                return bare.but(how=pick("SIGKILL SIGKILL SIGTERM"))
            case "signal":
                does = pick("nothing nothing send send close jump jump")
                base = on if does in ("send", "close") else bare
                base = base.but(n=self.random.randint(1, 500) if does == "send" else "")
                return base.but(does=does, restart=self.maybe(0.5))
            case "pause":
                if self.long_pauses and any(end.unread for end in state.ends.values()):
                    self.long_pauses -= 1
                    return bare.but(ms=self.random.randint(1500, 2000))
                return bare.but(ms=pick("1 5 30 70"))
            case "limit":
                return bare.but(how=pick("files files file_size memory"), hard=self.maybe(0.7))
            case "user":
                return bare.but(how=pick("setuid setresuid"))
            case "sandbox":
                return bare.but(how=pick("prctl seccomp"))
        return bare

    def add(self, verb: str, tries: int) -> None:
        any(self.model.accepts(self.propose(verb)) for _ in range(tries) if self.model.state.actors)

    def add_with_prelude(self, verb: str) -> None:
        state = self.model.state
        if all(state.has_ended(end) for end in state.ends) and self.chance(0.4):
            self.add("connect", 3)
            self.add("chat", 5)
        for each in [*self.random.choice(PRELUDES.get(verb, [""])).split(), verb]:
            self.add(each, 4)

    def wind_up(self) -> None:
        """Has every stream read to its end, so that no lost byte goes unnoticed."""
        model = self.model
        for actor in list(model.state.actors):
            model.accepts(step(actor, "continue"))
        for actor in list(model.state.actors):
            model.accepts(step(actor, "join"))
        for verb, how, size in [("recv", "read", 0), ("shutdown", "write", ""), ("recv", "read", -1)]:
            for slot in range(2 * ENDS):
                if slot % ENDS in model.state.ends:
                    model.accepts(step(self.holder(slot), verb, s=slot, n=size, how=how))


def generate(seed: int) -> Program:
    proposer = Proposer(seed)
    if proposer.chance(0.15):
        proposer.add("limit", 1)
    proposer.add("connect", 5)
    if proposer.chance(0.3):
        proposer.add("thread", 1)
    if proposer.chance(0.75):
        proposer.add("chat", 5)
    length = proposer.random.randint(8, 45)
    verbs, weights = zip(*proposer.weights.items())
    for verb in proposer.random.choices(verbs, weights, k=4 * length):
        if len(proposer.model.steps) < length:
            proposer.add_with_prelude(verb)
    proposer.wind_up()
    return Program(proposer.one_of("0 0 0 4 4 default default"), tuple(proposer.model.steps))
