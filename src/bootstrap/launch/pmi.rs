//! A client of the PMI-1 wire protocol: lines of `name=value` words, and one answer to each request.
//!
//! A rank has one connection to its launcher, and shares it with any MPI library in the process. So
//! this client reads nothing past its own answers, and changes none of the socket's modes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use oxccl_backend::{Error, Result, error};
use oxccl_os::process::{PerProcess, lock};

use super::exchange::{self, Store};
use super::mpi::{self, State};
use super::{Launch, is_set, number, slurm, text};
use crate::config::format::quoted;

pub(super) const FD: &str = "PMI_FD";
pub(super) const PORT: &str = "PMI_PORT";
pub(super) const RANK: &str = "PMI_RANK";
pub(super) const LOCAL_SIZE: &str = "MPI_LOCALNRANKS";

/// Launchers allow values of 1024 bytes.
const MAX_LINE: usize = 4096;

/// Kept from one exchange to the next, and for the farewell.
static OWN: PerProcess<Mutex<Option<Client>>> = PerProcess::new();

struct Client {
    /// Used only on threads that block `SIGPIPE`.
    socket: File,
    store: String,
}

pub(super) fn exchange(key: &str) -> Result<Launch> {
    let state = mpi::state();
    if state == Some(State::Finalized) {
        return Err(error!(
            InvalidUsage,
            "MPI_Finalize has closed the link to the launcher: call from_env before it"
        ));
    }
    let is_borrowed = state == Some(State::Running);
    let kept = if is_borrowed { None } else { lock(OWN.get()).take() };
    let mut client = kept.map_or_else(|| Client::connect(is_borrowed), Ok)?;
    let (rank, size) = client.introduce()?;
    let is_slurm = slurm::serves_pmi();
    let is_one_host = if is_slurm { slurm::is_one_host() } else { number(LOCAL_SIZE) == Ok(size) };
    // The link outlives a failure, or the launcher would kill the rank before it could say why.
    let launch = exchange::share(&mut client, key, rank, size, is_one_host);
    if is_slurm {
        // Slurm never answers a second `init`. Were MPI loaded later, it should fail and not hang.
        let _ = client.finalize();
    } else if !is_borrowed {
        *lock(OWN.get()) = Some(client);
        exchange::at_exit(farewell);
    }
    launch
}

/// Once MPI has started, the farewell is its own to say, or to leave out so that the job is ended.
fn farewell() {
    if let (None | Some(State::Idle), Some(client)) = (mpi::state(), lock(OWN.get()).take()) {
        let _ = client.finalize();
    }
}

impl Client {
    fn connect(is_borrowed: bool) -> Result<Self> {
        let socket = if is_set(FD) {
            let fd = number(FD)?;
            inherit(fd).ok_or_else(|| {
                error!(InvalidArgument, "{FD} is {fd}, but this process has not inherited that socket")
            })?
        } else {
            let address = text(PORT)?;
            dial(&address, is_borrowed).map_err(|cause| {
                Error::system(&format!("reach the launcher at {PORT}={}", quoted(&address)), cause)
            })?
        };
        Ok(Self { socket: socket.into(), store: String::new() })
    }

    /// Returns the rank and the size.
    fn introduce(&mut self) -> Result<(usize, usize)> {
        let place = if is_set(FD) {
            (number(RANK)?, number("PMI_SIZE")?)
        } else {
            self.call(&format!("initack pmiid={}", number::<u32>("PMI_ID")?), "initack")?;
            let settings = [self.receive("set")?, self.receive("set")?, self.receive("set")?].join(" ");
            let setting = |name| field(&settings, name)?.parse().ok();
            setting("rank").zip(setting("size")).ok_or_else(|| unexpected(&settings))?
        };
        self.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let answer = self.call("get_my_kvsname", "my_kvsname")?;
        self.store = field(&answer, "kvsname").ok_or_else(|| unexpected(&answer))?.into();
        Ok(place)
    }

    fn finalize(mut self) -> Result<()> {
        self.call("finalize", "finalize_ack").map(drop)
    }

    fn call(&mut self, request: &str, answer: &str) -> Result<String> {
        // One write: Slurm takes what one read gives for a whole request.
        self.socket.write_all(format!("cmd={request}\n").as_bytes()).map_err(lost)?;
        self.receive(answer)
    }

    fn receive(&mut self, command: &str) -> Result<String> {
        let (mut line, mut byte) = (String::new(), [0]);
        while line.len() < MAX_LINE && byte != *b"\n" {
            self.socket.read_exact(&mut byte).map_err(lost)?;
            line.push(byte[0].into());
        }
        let is_good = field(&line, "cmd") == Some(command) && matches!(field(&line, "rc"), None | Some("0"));
        if is_good && byte == *b"\n" { Ok(line) } else { Err(unexpected(&line)) }
    }
}

/// A value cannot hold `=`, which an id can. An id holds no `+`.
impl Store for Client {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let request = format!("put kvsname={} key={key} value={}", self.store, value.replace('=', "+"));
        self.call(&request, "put_result").map(drop)
    }

    fn barrier(&mut self) -> Result<()> {
        self.call("barrier_in", "barrier_out").map(drop)
    }

    fn get(&mut self, key: &str) -> Result<String> {
        let answer = self.call(&format!("get kvsname={} key={key}", self.store), "get_result")?;
        Ok(field(&answer, "value").ok_or_else(|| unexpected(&answer))?.replace('+', "="))
    }
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// A child may have the variable without the socket, and have given its number to something else.
fn inherit(fd: RawFd) -> Option<OwnedFd> {
    let socket = UnixStream::from(duplicate(fd)?);
    socket.peer_addr().ok()?.is_unnamed().then(|| socket.into())
}

/// The launcher answers only a rank's newest connection, so one of MPI's must be used and not replaced.
fn dial(address: &str, is_borrowed: bool) -> io::Result<OwnedFd> {
    let addresses: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
    if !is_borrowed {
        return Ok(TcpStream::connect(&*addresses)?.into());
    }
    let own = lock(OWN.get()).as_ref().map(|client| client.socket.as_raw_fd());
    fs::read_dir("/proc/self/fd")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok().filter(|&fd| Some(fd) != own))
        .filter_map(|fd| duplicate(fd).map(TcpStream::from))
        .find(|socket| socket.peer_addr().is_ok_and(|peer| addresses.contains(&peer)))
        .map(OwnedFd::from)
        .ok_or_else(|| io::Error::other("MPI is running, but has no connection to it"))
}

/// Only of a socket: to close the copy of a file would release the application's locks on it.
fn duplicate(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the kernel checks the number, and the copy belongs to nobody else.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        let is_socket = libc::fstat(fd, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK;
        let copy = is_socket.then(|| libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0))?;
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }
}

fn lost(cause: io::Error) -> Error {
    error!(System, "the launcher has closed its PMI link, which serves one program a rank: {cause}")
}

fn unexpected(line: &str) -> Error {
    // A value may be the job's secret.
    let line = line.split_once("value=").map_or(line, |(start, _)| start);
    error!(System, "the launcher's PMI server has answered {}", quoted(line.trim()))
}
