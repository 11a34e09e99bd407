//! Settings for new listeners and streams.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sdp_engine::extension::Extension;
use sdp_engine::policy::{CreditPolicy, PathPolicy};
use sdp_engine::{ExtensionFactory, Overrides, Path, Profile, Thresholds, Tuning, misuse};
use sdp_fabric::Kind;
use sdp_fabric::roce::Impairment;

use crate::capture::Capture;
use crate::config::Config;
use crate::connection::Connection;
use crate::environment::{self as env, fill};
use crate::group::Group;
use crate::listener::SdpListener;
use crate::poll::Remote;
use crate::settings::{RecvPoll, Transport};
use crate::stream::SdpStream;
use crate::tcp_table::explain_refusal;

const BUFFER_COUNTS: RangeInclusive<u32> = sdp_proto::MIN_BUFFER_COUNT..=u16::MAX as u32;
const BUFFER_SIZES: RangeInclusive<u32> = 64..=1 << 20;
const RETRY_TIMES: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);
const DEFAULT_BACKLOG: u32 = 128;
const DEFAULT_CLAIM_TIMEOUT: Duration = Duration::from_millis(5);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Settings for new listeners and streams. A listener's streams get the listener's settings.
///
/// What is not set here comes from the variable that each method names, and then from the fabric's
/// default. A bad value is an `InvalidInput` error that names it.
///
/// ```
/// use sockets_direct::{Builder, RecvPoll, Transport};
///
/// let builder = Builder::new().transport(Transport::Shm).recv_poll(RecvPoll::Off);
/// let listener = builder.bind("[::1]:0").or_else(|_| builder.bind("127.0.0.1:0"))?;
/// let stream = builder.connect(listener.local_addr()?)?;
/// assert_eq!(stream.info()?.recv_poll, RecvPoll::Off);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    transport: Option<Transport>,
    source: Option<IpAddr>,
    tos: Option<u8>,
    pub(crate) default_tos: Option<u8>,
    retry_time: Option<Duration>,
    impairment: Option<Impairment>,
    recv_poll: Option<RecvPoll>,
    claim_timeout: Option<Duration>,
    backlog: Option<u32>,
    only_v6: Option<bool>,
    inheritable: Option<bool>,
    exit_flush: Option<bool>,
    rendezvous: Option<String>,
    meet: Option<PathBuf>,
    pub(crate) is_unlisted: bool,
    pub(crate) excluded: Option<Kind>,
    groups: Vec<Arc<Group>>,
    capture: Capture,
    overrides: Overrides,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident $(in $part:ident)?: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self$(.$part)?.$name = Some($name);
            self
        }
    )*};
}

impl Builder {
    /// A builder with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The fabric that carries the connection. By default the address decides. `SDP_TRANSPORT`.
        transport: Transport;
        /// The address to connect from, which on `verbs` picks the adapter. `SDP_SOURCE`.
        source: IpAddr;
        /// On `verbs` and `roce`, the type of service, as with `IP_TOS`: four times the DSCP. `SDP_TOS`.
        tos: u8;
        /// On `verbs` and `roce`, how long a connection outlives a silent peer or a port that is down: from
        /// 1 ms to an hour. The default is 7.5 s. `SDP_RETRY_TIME`.
        retry_time: Duration;
        /// Loses, delays, reorders or limits the packets that this end sends. Only `roce` can, so
        /// `Auto` then means `roce`, and another transport is an error. `SDP_IMPAIRMENT`.
        impairment: Impairment;
        /// How long a call that has to wait spins before it sleeps. `SDP_RECV_POLL`.
        recv_poll: RecvPoll;
        /// How long an event is left to the application's poller or sleeping thread, before the
        /// background thread handles it and counts a timer rescue. The default is 5 ms. That thread
        /// may take up to 30 ms to see the event.
        claim_timeout: Duration;
        /// Connections that may wait for `accept`; later ones wait to connect. The default is 128.
        backlog: u32;
        /// As IPV6_V6ONLY: a listener on `[::]` leaves IPv4 connectors to another one.
        only_v6: bool;
        /// Whether listeners and open streams on `shm` survive `fork`, and work in both processes.
        /// Such a stream then only copies, and it ends when the last process has let go.
        inheritable: bool;
        /// Whether the end of the process closes streams that are still in use. The default is true;
        /// otherwise the peer sees a reset.
        exit_flush: bool;
        /// On `shm`, the abstract socket name under which the two ends meet, instead of a port. Any
        /// user can take or dial any name.
        rendezvous: String;
        /// A fixed number of receive buffers, at least 3. `SDP_BUFFER_COUNT`.
        buffer_count in overrides: u32;
        /// A fixed size of receive buffers, header included: 64 bytes to 1 MiB. `SDP_BUFFER_SIZE`.
        buffer_size in overrides: u32;
        /// One data path for every write. For Write ZCopy, set it at both ends. `SDP_PATH`.
        path in overrides: Path;
        /// How the two thresholds are chosen where they are not set. `SDP_THRESHOLDS`.
        thresholds in overrides: Thresholds;
        /// Larger writes use BZCopy, in which the adapter reads the caller's memory. `None` is never.
        /// `SDP_BZCOPY_THRESHOLD`.
        bzcopy_threshold in overrides: Option<usize>;
        /// Larger writes use ZCopy, in which RDMA moves the bytes with no copy. `None` is never.
        /// `SDP_ZCOPY_THRESHOLD`.
        zcopy_threshold in overrides: Option<usize>;
        /// Whether to send all of SDP's messages, or only those that the Linux kernel driver accepts.
        /// `SDP_PROFILE`.
        profile in overrides: Profile;
        /// Probes the peer after this long without traffic. `SDP_KEEPALIVE`.
        keepalive in overrides: Option<Duration>;
        /// How long the peer may take to give back memory that a ZCopy write has lent it (to answer a
        /// SrcAvailCancel), before the connection is reset.
        /// The default is 60 s. `SDP_CANCEL_TIMEOUT`.
        cancel_timeout in overrides: Duration;
        /// Whether messages with experimental MIDs are accepted. Otherwise they end the connection.
        experimental in overrides: bool;
        /// Whether writes that lack a credit are taken, and merged into full messages. The default
        /// is true, and `shm` never does. Otherwise each write waits, and has its own messages.
        merging in overrides: bool;
    }

    /// Replaces the rule for credit updates.
    pub fn credit_policy(mut self, policy: impl CreditPolicy + 'static) -> Self {
        self.overrides.credit_policy = Some(Arc::new(policy));
        self
    }

    /// Replaces the choice of data path.
    pub fn path_policy(mut self, policy: impl PathPolicy + 'static) -> Self {
        self.overrides.path_policy = Some(Arc::new(policy));
        self
    }

    /// Gives each connection an extension that `make` returns. Such a stream does not survive `fork`.
    pub fn extension<E: Extension + 'static>(
        mut self,
        make: impl Fn() -> E + Send + Sync + 'static,
    ) -> Self {
        self.overrides.extension = Some(ExtensionFactory::new(make, crate::runtime::now));
        self
    }

    /// Lets `shm` reach other network namespaces of this host, such as containers, that are given the
    /// same directory. Whoever may use the directory is trusted. `SDP_MEET`.
    pub fn meet(mut self, directory: impl Into<PathBuf>) -> Self {
        self.meet = Some(directory.into());
        self
    }

    /// Records connections in this pcapng file, which Wireshark decodes as SDP. `SDP_CAPTURE`.
    pub fn capture(mut self, file: impl Into<PathBuf>) -> Self {
        self.capture.file = Some(file.into());
        self
    }

    /// The bytes kept of each captured frame; 0, the default, keeps all. `SDP_CAPTURE_SNAPLEN`.
    pub fn capture_snap_len(mut self, len: u32) -> Self {
        self.capture.snap_len = Some(len);
        self
    }

    /// The size at which a capture stops. The default is 1 GiB. `SDP_CAPTURE_LIMIT`.
    pub fn capture_limit(mut self, len: u64) -> Self {
        self.capture.limit = Some(len);
        self
    }

    /// On `verbs`, makes connections share the completion queues of these loops, taking turns.
    pub fn poll_loop<T>(self, loops: &[Remote<T>]) -> Self {
        Self { groups: loops.iter().map(Remote::group).collect(), ..self }
    }

    /// Listens on the first of the addresses that can be bound.
    ///
    /// # Errors
    /// The error of the last address:
    /// - `InvalidInput` for a bad setting, which the message names.
    /// - `AddrInUse` if another SDP socket has the port.
    /// - `AddrNotAvailable` if the address is not this host's.
    /// - `PermissionDenied` for a port below 1024 without the right to it.
    pub fn bind(&self, addresses: impl ToSocketAddrs) -> io::Result<SdpListener> {
        let config = self.resolved()?;
        first_success(addresses, |address| SdpListener::open(address, config.clone()))
    }

    /// Connects to the first of the addresses that answers within 30 s.
    ///
    /// # Errors
    /// The error of the last address:
    /// - `InvalidInput` for a bad setting, which the message names.
    /// - `ConnectionRefused` if no SDP listener is there. If this host has a TCP listener on that port,
    ///   the message says so. [`SdpOrTcpStream`](crate::SdpOrTcpStream) would reach it.
    /// - `TimedOut` if nothing answers.
    /// - Another kind if the fabric cannot be used, with a message that names the cause.
    pub fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<SdpStream> {
        let config = self.resolved()?;
        let addresses = Vec::from_iter(addresses.to_socket_addrs()?);
        first_success(&addresses[..], |to| Connection::connect(to, &config, CONNECT_TIMEOUT))
            .map(SdpStream::new)
            .map_err(|error| explain_refusal(error, &addresses))
    }

    /// Connects, or gives `TimedOut`.
    ///
    /// # Errors
    /// As [`connect`](Self::connect), and `InvalidInput` for a timeout of zero.
    pub fn connect_timeout(
        &self,
        address: &SocketAddr,
        timeout: Duration,
    ) -> io::Result<SdpStream> {
        if timeout.is_zero() {
            return Err(misuse("cannot set a 0 duration timeout"));
        }
        Connection::connect(*address, &self.resolved()?, timeout)
            .map(SdpStream::new)
            .map_err(|error| explain_refusal(error, &[*address]))
    }

    /// Starts to connect, and returns a non-blocking stream. It becomes writable when the attempt is
    /// over; [`SdpStream::take_error`] then says whether it failed.
    ///
    /// # Errors
    /// As [`connect`](Self::connect), if the failure is known at once. A refusal is not checked for a
    /// TCP listener.
    pub fn connect_nonblocking(&self, address: SocketAddr) -> io::Result<SdpStream> {
        Connection::connect_in_background(address, &self.resolved()?, CONNECT_TIMEOUT)
            .map(SdpStream::new)
    }

    /// These settings for an [`Engine`](crate::engine::Engine) on a fabric of this kind.
    ///
    /// # Errors
    /// `InvalidInput` for a bad setting.
    pub fn tuning(&self, kind: Kind) -> io::Result<Tuning> {
        Ok(self.checked()?.overrides.tuning(kind))
    }

    pub(crate) fn resolved(&self) -> io::Result<Arc<Config>> {
        let this = self.checked()?;
        let transport = match (this.transport.unwrap_or_default(), this.impairment) {
            (transport, None) => transport,
            (Transport::Auto | Transport::Roce, _) => Transport::Roce,
            (other, _) => {
                return Err(misuse(format!(
                    "an impairment (SDP_IMPAIRMENT) needs the transport roce, not {other}"
                )));
            }
        };
        Ok(Arc::new(Config {
            transport,
            source: this.source,
            tos: this.tos.or(this.default_tos),
            retry_time: this.retry_time,
            impairment: this.impairment,
            recv_poll: this.recv_poll.unwrap_or_default(),
            claim_timeout: this.claim_timeout.unwrap_or(DEFAULT_CLAIM_TIMEOUT),
            backlog: this.backlog.unwrap_or(DEFAULT_BACKLOG).max(1),
            only_v6: this.only_v6.unwrap_or(false),
            inheritable: this.inheritable.unwrap_or(false),
            exit_flush: this.exit_flush.unwrap_or(true),
            rendezvous: this.rendezvous,
            meet: this.meet.or_else(env::meeting_directory).map(path::absolute).transpose()?,
            is_unlisted: this.is_unlisted,
            excluded: this.excluded,
            groups: this.groups,
            recorder: this.capture.open()?,
            overrides: this.overrides,
        }))
    }

    /// A checked copy, with the environment applied.
    fn checked(&self) -> io::Result<Self> {
        let mut this = self.clone();
        let overrides = &mut this.overrides;
        fill(&mut this.transport, "SDP_TRANSPORT", str::parse)?;
        fill(&mut this.source, "SDP_SOURCE", env::described("an IP address"))?;
        fill(&mut this.tos, "SDP_TOS", env::byte)?;
        fill(&mut this.retry_time, "SDP_RETRY_TIME", env::time)?;
        fill(&mut this.impairment, "SDP_IMPAIRMENT", str::parse)?;
        fill(&mut this.recv_poll, "SDP_RECV_POLL", str::parse)?;
        fill(&mut overrides.buffer_count, "SDP_BUFFER_COUNT", env::described("a count"))?;
        fill(&mut overrides.buffer_size, "SDP_BUFFER_SIZE", env::size)?;
        fill(&mut overrides.path, "SDP_PATH", str::parse)?;
        fill(&mut overrides.thresholds, "SDP_THRESHOLDS", str::parse)?;
        fill(&mut overrides.bzcopy_threshold, "SDP_BZCOPY_THRESHOLD", env::threshold)?;
        fill(&mut overrides.zcopy_threshold, "SDP_ZCOPY_THRESHOLD", env::threshold)?;
        fill(&mut overrides.profile, "SDP_PROFILE", str::parse)?;
        fill(&mut overrides.keepalive, "SDP_KEEPALIVE", env::period)?;
        fill(&mut overrides.cancel_timeout, "SDP_CANCEL_TIMEOUT", env::time)?;
        check_range("the buffer count (SDP_BUFFER_COUNT)", overrides.buffer_count, BUFFER_COUNTS)?;
        check_range("the buffer size (SDP_BUFFER_SIZE)", overrides.buffer_size, BUFFER_SIZES)?;
        if let Some(time) = this.retry_time.filter(|time| !RETRY_TIMES.contains(time)) {
            return Err(misuse(format!(
                "the retry time (SDP_RETRY_TIME) is {}, but must be from 1ms to 1h",
                humantime::format_duration(time)
            )));
        }
        if overrides.keepalive.flatten().is_some_and(|period| period.is_zero()) {
            return Err(misuse("the keepalive period (SDP_KEEPALIVE) cannot be zero"));
        }
        if (overrides.profile, overrides.path) == (Some(Profile::Legacy), Some(Path::WriteZCopy)) {
            return Err(misuse(
                "the legacy profile (SDP_PROFILE) has no write-zcopy path (SDP_PATH)",
            ));
        }
        Ok(this)
    }
}

/// # Connecting
///
/// These use the settings of the environment. A [`Builder`] can set them in code.
impl SdpStream {
    /// Connects to the first of the addresses that answers within 30 s.
    ///
    /// # Errors
    /// As [`Builder::connect`]. `ConnectionRefused` can mean that the server has only TCP.
    pub fn connect(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().connect(addresses)
    }

    /// Connects, or gives `TimedOut`.
    ///
    /// # Errors
    /// As [`Builder::connect_timeout`].
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        Builder::new().connect_timeout(address, timeout)
    }
}

/// This uses the settings of the environment. A [`Builder`] can set them in code.
impl SdpListener {
    /// Listens on the first of the addresses that can be bound.
    ///
    /// # Errors
    /// As [`Builder::bind`].
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().bind(addresses)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields.field("transport", &self.transport).field("path", &self.overrides.path);
        fields.field("recv_poll", &self.recv_poll).finish_non_exhaustive()
    }
}

fn check_range(name: &str, value: Option<u32>, range: RangeInclusive<u32>) -> io::Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => Err(misuse(format!(
            "{name} is {value}, but it must be from {} to {}",
            range.start(),
            range.end()
        ))),
        None => Ok(()),
    }
}

pub(crate) fn first_success<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last_error = None;
    for address in addresses.to_socket_addrs()? {
        match attempt(address) {
            Ok(made) => return Ok(made),
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error.unwrap_or_else(|| misuse("could not resolve to any addresses")))
}
