//! Why a connection is on TCP, in words that name the cause and the remedy.

use std::fmt;
use std::io::{self, ErrorKind};

use crate::log::{self, Level};

macro_rules! reasons {
    ($($name:ident => $text:literal,)*) => {
        /// It is a number, because forked processes share it and need not trust each other.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($name),*
        }

        impl Reason {
            const ALL: &[(Self, &str)] = &[$((Self::$name, $text)),*];
        }
    };
}

reasons! {
    NeverBusy => "it was never busy (that takes 100 reads and writes, 200 while connections end too soon for their moves to pay, or as many as SDP_UPGRADE_AFTER says)",
    NeverConnected => "it was never established: the connect failed or was given up",
    NoByte => "its connect was under way, and it had carried no byte when the report ended or its process was killed",
    Ending => "it was already ending when it became busy",
    InHandler => "it was busy only inside a signal handler, where no move can begin",
    PlainPeer => "its peer does not run the library, or keeps it on TCP (see the peer's sdp run --report)",
    NoOffer => "its peer did not offer to move (it may be switched off; see sdp on, and the peer's sdp run --report)",
    PeerRefused => "its peer gave up the move before a byte had moved (see the peer's sdp run --report)",
    PeerElsewhere => "its other end is not in this network namespace, as behind NAT",
    OtherHost => "its peer is on another host (--rdma allows verbs) or in another network namespace (--meet allows shm)",
    NotMet => "its peer did not offer to move in the directory of --meet: it is not busy, has no such directory, or is on another host or behind NAT or a proxy",
    Unproven => "a listener in the directory of --meet did not prove to be its peer: that is in another network, NAT is in between, or UDP is blocked",
    CountsDiffer => "its ends count different numbers of bytes, as with a transparent proxy between them",
    NoDirectory => "the directory of --meet cannot be used: check its permissions, and that /proc is mounted (log min-level 8 shows the error)",
    OtherUser => "one end is used by another user than the one who opened or accepted it (change user first), or by one who has no name in this user namespace (PrivateUsers=no)",
    NoNetlink => "netlink sockets are forbidden, so the peer cannot be checked (RestrictAddressFamilies needs AF_NETLINK)",
    NoUnixSockets => "Unix sockets are forbidden (RestrictAddressFamilies needs AF_UNIX)",
    RefusedCall => "the kernel refused a call that a move needs (SystemCallFilter must allow memfd_create and prlimit64)",
    NoThread => "no thread could be started (raise RLIMIT_NPROC or TasksMax; HAProxy needs insecure-fork-wanted)",
    Descriptors => "the program needs its descriptors (set the hard RLIMIT_NOFILE above the soft one)",
    AddressSpace => "the program needs its address space (raise RLIMIT_AS, ulimit -v)",
    Memory => "the library could get no memory (raise RLIMIT_AS or RLIMIT_DATA)",
    LargeRings => "the process already has 512 MiB of shared memory for other connections' unread bytes",
    SendBuffer => "its send buffer is too small to take back what SDP would hold (raise SO_SNDBUF or net.core.wmem_max to 1 MiB)",
    FileSize => "the limit on file sizes is too low for shared memory (raise RLIMIT_FSIZE, ulimit -f)",
    NoDevice => "no RDMA device serves its addresses (see sdp info; log min-level 8 shows the error)",
    Failed => "the move failed (log min-level 8 shows why)",
    SwitchedOff => "the process is switched off (sdp on PID undoes that)",
    Filter => "the program installed a seccomp filter (it can move only with the program's own sandbox turned off)",
    ProcessChange => "the process changed its user, capabilities, namespaces or memory locks; it may move again",
    IoUring => "the program called io_uring_setup, and the library cannot see I/O through a ring (have the program use epoll instead)",
    RawCall => "the program reads or writes it through syscall()",
    Unseen => "some of its traffic does not go through the C library",
    Unread => "bytes lay unread for a second; it may move again",
    PeerWentBack => "its peer went back to TCP (see the peer's sdp run --report)",
    PeerLeft => "its peer has closed it, or has ended",
    SeveralUsers => "several processes use it; it may move once only one holds it",
    SharedEpoll => "a fork shares it and an epoll set, where its entry is EPOLLONESHOT or was added after the fork (start other programs with posix_spawn)",
    DriverDied => "the process that had moved it was killed",
    Cloned => "a process made by clone() or _Fork() shares it",
    Stdio => "it is used through stdio: fdopen, dprintf, or as descriptor 0, 1 or 2",
    PassedUnused => "it was handed to another process before any traffic, and may move there",
    SenderHolds => "it came with SCM_RIGHTS, and its sender has not closed it, or has used or shared it",
    Passed => "it is passed to another process with SCM_RIGHTS",
    Inherited => "another program inherits it (FD_CLOEXEC prevents that)",
    ListedExec => "the program called execl, execlp or execle",
    Daemon => "the program called daemon()",
    Urgent => "it carries urgent data (MSG_OOB)",
    Disconnected => "the program disconnected it with connect(AF_UNSPEC)",
    Async => "the program set O_ASYNC, which only the kernel's TCP has (turn that off in the program)",
    LowWater => "the program set SO_RCVLOWAT, which only the kernel's TCP has (turn that off in the program)",
    PeekOffset => "the program set SO_PEEK_OFF, which only the kernel's TCP has (turn that off in the program)",
    ZeroCopy => "the program set SO_ZEROCOPY, which only the kernel's TCP has (turn that off in the program)",
    Timestamps => "the program set SO_TIMESTAMP or one of its like, which only the kernel's TCP has (turn that off in the program)",
    KernelTls => "the program set TCP_ULP, as for kernel TLS, which only the kernel's TCP has (turn that off in the program)",
    Repair => "the program set TCP_REPAIR, which only the kernel's TCP has (turn that off in the program)",
}

impl Reason {
    pub fn from_number(number: u8) -> Self {
        Self::ALL.get(usize::from(number)).map_or(Self::Failed, |(reason, _)| *reason)
    }

    /// `forbidden` is the reason if the kernel has refused a kind of socket.
    pub fn of_error(error: &io::Error, forbidden: Self) -> Self {
        log::write(Level::Warning, format_args!("a connection cannot move: {error}"));
        match (error.raw_os_error(), error.kind()) {
            (Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT | libc::EPERM | libc::EACCES), _) => {
                forbidden
            }
            (Some(libc::EMFILE | libc::ENFILE), _) => Self::Descriptors,
            (_, ErrorKind::OutOfMemory) => Self::Memory,
            (_, ErrorKind::FileTooLarge) => Self::FileSize,
            _ => Self::Failed,
        }
    }

    /// Whether it may give the socket to a process that the library does not count.
    pub fn may_share(self) -> bool {
        !self.is_option()
            && !matches!(self, Self::Stdio | Self::Urgent | Self::Async | Self::SharedEpoll)
    }

    /// Whether it is one of the socket options, which come last.
    pub fn is_option(self) -> bool {
        self as u8 >= Self::LowWater as u8
    }

    pub fn text(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}
