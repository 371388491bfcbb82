//! Sockets that never block, raise a signal, or pass to a child.

use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, ptr};

use oxccl_backend::{Error, Result, error};
use rustix::io::{Errno, FdFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::interface::with_scope_of;
use super::{Statistics, fork};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// The most connections that wait at a listener. The kernel lowers it to its own limit.
const MAX_BACKLOG: u16 = u16::MAX;

/// A non-blocking descriptor that neither `exec` nor `fork` keeps open.
///
/// In a forked child it is an unconnected socket, on which every transfer fails.
#[derive(Debug)]
pub struct Socket(ManuallyDrop<OwnedFd>);

impl Socket {
    /// Takes over a socket of any family.
    pub fn adopt(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = descriptor.into();
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
        Self::open(|| Ok(descriptor))
    }

    fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        fork::open(|| Ok(open()?)).map(|descriptor| Self(ManuallyDrop::new(descriptor)))
    }

    fn tcp(ip: IpAddr) -> io::Result<Self> {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Self::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        // Accepted sockets inherit it.
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(socket)
    }

    /// Whether a [`dial`] has succeeded by now, or why it failed. The socket turns writable when it ends.
    pub fn is_connected(&self) -> io::Result<bool> {
        sockopt::socket_error(self)??;
        match self.peer_address() {
            // A dial to a local port where nobody listens may be given that very port as its source.
            Ok(peer) if peer == self.local_address()? => Err(Errno::CONNREFUSED.into()),
            Ok(_) => Ok(true),
            Err(cause) if cause.kind() == io::ErrorKind::NotConnected => Ok(false),
            Err(cause) => Err(cause),
        }
    }

    /// The bytes that the peer's host has yet to acknowledge. A connection that has ended has none.
    pub fn unacknowledged(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: on a socket, this request writes one `int`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        if bytes > 0 && self.peer_address().is_ok() { bytes as usize } else { 0 }
    }

    /// The bytes that the kernel has not put on the wire yet.
    pub fn unsent(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: on a socket, this request writes one `int`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut bytes) };
        bytes as usize
    }

    /// The memory of the packets that TCP has sent, and that still wait in this host for a qdisc or a NIC.
    pub fn queued_for_device(&self) -> usize {
        let mut counters = [0_u32; libc::SK_MEMINFO_WMEM_ALLOC as usize + 1];
        let (answer, mut bytes) = (counters.as_mut_ptr().cast(), size_of_val(&counters) as libc::socklen_t);
        // SAFETY: the kernel writes no more than `bytes`.
        unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO, answer, &mut bytes)
        };
        counters[libc::SK_MEMINFO_WMEM_ALLOC as usize] as usize
    }

    /// What the kernel has measured on a TCP connection.
    pub fn statistics(&self) -> Statistics {
        Statistics::of(self.as_fd())
    }

    /// Asks the peer's host each second whether it still has the connection, since a reset is sent only once.
    pub fn probe_each_second(&self) {
        for (option, value) in [(libc::TCP_KEEPIDLE, 1), (libc::TCP_KEEPINTVL, 1), (libc::TCP_KEEPCNT, 127)] {
            self.suggest::<libc::c_int>(libc::IPPROTO_TCP, option, &value);
        }
        self.suggest::<libc::c_int>(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &1);
    }

    /// Sets an option that the caller can do without.
    pub fn suggest<T>(&self, level: libc::c_int, option: libc::c_int, value: &T) {
        let (value, bytes) = (ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel only reads those bytes of `value`, and checks them.
        unsafe { libc::setsockopt(self.0.as_raw_fd(), level, option, value, bytes) };
    }

    /// This end of a TCP socket. IPv4 comes back as such, even from a dual-stack socket.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(canonical(net::getsockname(self)?.try_into()?))
    }

    /// The other end of a TCP socket.
    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        Ok(canonical(net::getpeername(self)?.ok_or(Errno::NOTCONN)?.try_into()?))
    }
}

impl io::Read for &Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(*self, buffer, RecvFlags::empty())?.0)
    }
}

impl io::Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(*self, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        fork::close(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Names the calling thread's network namespace, unless `/proc` is missing.
pub fn namespace() -> Option<u64> {
    rustix::fs::stat("/proc/thread-self/ns/net").ok().map(|namespace| namespace.st_ino)
}

/// `127.0.0.1`, or `::1` on a host that has only that.
pub fn loopback() -> IpAddr {
    let exists =
        |ip: IpAddr| Socket::tcp(ip).is_ok_and(|socket| net::bind(&socket, &SocketAddr::new(ip, 0)).is_ok());
    let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    if !exists(v4) && exists(v6) { v6 } else { v4 }
}

/// Listens on the first free one of `ports`, or on any port, and says where.
///
/// `::` stands for every address of both families, or of IPv4 on a host that has no IPv6.
pub fn listen(ip: IpAddr, ports: Option<RangeInclusive<u16>>) -> Result<(Socket, SocketAddr)> {
    let ports = ports.unwrap_or(0..=0);
    for port in ports.clone() {
        match listen_at(with_scope_of(SocketAddr::new(ip, port), ip)) {
            Ok(listening) => return Ok(listening),
            Err(cause) => match Errno::from_io_error(&cause) {
                Some(Errno::ADDRINUSE | Errno::ACCESS) if port != 0 => {}
                Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) if ip == Ipv6Addr::UNSPECIFIED => {
                    return listen(Ipv4Addr::UNSPECIFIED.into(), Some(ports));
                }
                _ => return Err(Error::system(&format!("listen on {ip}"), cause)),
            },
        }
    }
    let (first, last) = ports.into_inner();
    Err(error!(System, "cannot listen on {ip}: no port from {first} to {last} is free; widen OXCCL_PORTS"))
}

fn listen_at(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::tcp(address.ip())?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // The last job's connections linger on its ports for a minute.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, MAX_BACKLOG.into())?;
    let address = socket.local_address()?;
    Ok((socket, address))
}

/// Starts to connect. [`Socket::is_connected`] tells how that ends.
pub fn dial(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::tcp(address.ip())?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(cause) => Err(cause.into()),
    }
}

/// The next connection that waits at a listener of any family, if there is one.
pub fn accept(listener: &Socket) -> io::Result<Option<Socket>> {
    loop {
        match Socket::open(|| net::accept_with(listener, FLAGS)) {
            Ok(socket) => return Ok(Some(socket)),
            Err(cause) => match Errno::from_io_error(&cause) {
                Some(Errno::AGAIN) => return Ok(None),
                // These are the troubles of one connection, not of the listener.
                Some(
                    Errno::CONNABORTED
                    | Errno::PROTO
                    | Errno::NETDOWN
                    | Errno::NETUNREACH
                    | Errno::HOSTDOWN
                    | Errno::HOSTUNREACH,
                ) => {}
                _ => return Err(cause),
            },
        }
    }
}

/// Makes a TCP connection fail once the peer's host has been silent for about `limit`, 2 s at least.
///
/// A stopped process is not silent, because its kernel answers. But the connection also fails if the
/// peer's receive buffer stays full for that long, so this suits only links that carry little.
pub fn keep_alive(socket: &Socket, limit: Duration) -> io::Result<()> {
    let limit = limit.clamp(Duration::from_secs(2), Duration::from_millis(i32::MAX as u64));
    // The kernel counts whole seconds, and gives up only when a probe is due.
    let fraction = |divisor: u64| Duration::from_secs((limit.as_secs() / divisor).clamp(1, i16::MAX as u64));
    sockopt::set_tcp_keepidle(socket, fraction(3))?;
    sockopt::set_tcp_keepintvl(socket, fraction(10))?;
    sockopt::set_tcp_user_timeout(socket, limit.as_millis() as u32)?;
    // A lost packet is sent again at a steady pace, which a link that carries little can afford.
    socket.suggest::<libc::c_int>(libc::IPPROTO_TCP, libc::TCP_THIN_LINEAR_TIMEOUTS, &1);
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// Whether a dial that failed after `duration` may have only lost packets. The kernel reports a host as
/// unreachable after three unanswered ARP requests, and a router or a firewall does so at once.
pub fn may_be_packet_loss(cause: &io::Error, duration: Duration) -> bool {
    cause.kind() == io::ErrorKind::HostUnreachable && duration >= Duration::from_millis(100)
}

/// How long a rank waits for a dial before it dials again. The kernel would wait for 1, 2, 4 and 8 s.
pub const FIRST_DIAL_PATIENCE: Duration = Duration::from_millis(250);

/// It grows, so that a link with any delay connects in the end.
pub fn next_dial_patience(last: Duration) -> Duration {
    last + last / 4
}
