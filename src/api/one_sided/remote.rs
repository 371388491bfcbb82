//! Puts, gets and signals between hosts. They are tagged messages of a communicator of their own, and a thread of each
//! rank serves them, whatever the application is doing. Those from one rank are served in order.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Device, Error, ErrorKind, Result, error};
use oxccl_os::process::{lock, spawn};

use crate::config::unwind;
use crate::memory::{Command, Serial, copy_shared};
use crate::runtime::TICK;
use crate::runtime::gpu::GpuRuntime;
use crate::{Communicator, Failed, Operation};

const REQUEST: u64 = 0;
const REPLY: u64 = 1;

/// The most data in a message.
const PIECE: usize = 256 << 10;
const HEADER: usize = size_of::<Header>();

/// The start of a request. A put's data follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// That of a [`Command`].
    kind: u32,
    wants_reply: u32,
    window: Serial,
    offset: usize,
    bytes: usize,
}

/// A place in another rank's part of a window.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub peer: usize,
    pub window: Serial,
    pub offset: usize,
}

/// This rank's end of a put or a get.
#[derive(Clone, Copy)]
pub(super) enum Local<'a> {
    Memory(*mut u8, Option<&'a dyn Device>),
    Window(Serial, usize),
}

pub(super) struct Remote {
    endpoint: Arc<Endpoint>,
    /// One request at a time, so that a reply needs no number.
    client: Mutex<Client>,
    server: Option<JoinHandle<()>>,
}

struct Endpoint {
    comm: Communicator,
    parent: Arc<GpuRuntime>,
    is_closing: AtomicBool,
}

struct Client {
    message: Vec<u8>,
    /// By rank: it has been sent a put since its last reply.
    is_unconfirmed: Vec<bool>,
}

impl Remote {
    /// A collective.
    pub fn open(parent: &Communicator) -> Result<Self> {
        let mut settings = parent.settings().clone();
        // The server waits for as long as no peer has a request.
        (settings.warn_after, settings.trace, settings.timeout) = (Duration::MAX, None, parent.timeout()?);
        let comm = parent.split_with(Some(0), 0, &settings)?.expect("this rank gave a colour");
        let client = Client { message: vec![0; HEADER + PIECE], is_unconfirmed: vec![false; comm.size()] };
        let endpoint =
            Arc::new(Endpoint { comm, parent: Arc::clone(&parent.driver()?.gpu), is_closing: false.into() });
        let served = Arc::clone(&endpoint);
        let server = spawn_for(&endpoint.parent, "oxccl-one-sided", Box::new(move || served.serve()))?;
        Ok(Self { endpoint, client: Mutex::new(client), server: Some(server) })
    }

    /// Returns once the source may be used again.
    ///
    /// # Safety
    /// Memory that `source` names can be read.
    pub unsafe fn put(&self, source: Local<'_>, to: Place, bytes: usize) -> Result<()> {
        let client = &mut *lock(&self.client);
        for done in (0..bytes).step_by(PIECE) {
            let (piece, to) = (PIECE.min(bytes - done), Place { offset: to.offset + done, ..to });
            // SAFETY: by this function's own condition.
            unsafe {
                self.endpoint.copy(Command::GET, source, done, &mut client.message[HEADER..][..piece])
            }?;
            client.is_unconfirmed[to.peer] = true;
            self.request(client, Command::PUT, to, piece)?;
        }
        Ok(())
    }

    /// # Safety
    /// Memory that `destination` names can be written.
    pub unsafe fn get(&self, from: Place, destination: Local<'_>, bytes: usize) -> Result<()> {
        let client = &mut *lock(&self.client);
        for done in (0..bytes).step_by(PIECE) {
            let piece = PIECE.min(bytes - done);
            self.request(client, Command::GET, Place { offset: from.offset + done, ..from }, piece)?;
            // SAFETY: by this function's own condition.
            unsafe { self.endpoint.copy(Command::PUT, destination, done, &mut client.message[..piece]) }?;
        }
        Ok(())
    }

    /// Adds 1 to a flag in host memory. It also confirms the puts before it, since the peer may leave once it has the
    /// signal, and could then answer no flush.
    pub fn signal(&self, flag: Place) -> Result<()> {
        self.request(&mut lock(&self.client), Command::SIGNAL, flag, 0)
    }

    /// Waits until every put has been written.
    pub fn flush(&self) -> Result<()> {
        let client = &mut *lock(&self.client);
        for peer in 0..client.is_unconfirmed.len() {
            if client.is_unconfirmed[peer] {
                self.request(client, Command::FLUSH, Place { peer, window: 0, offset: 0 }, 0)?;
            }
        }
        Ok(())
    }

    /// Sends a request, and leaves its reply at the start of the message.
    fn request(&self, client: &mut Client, kind: u32, place: Place, bytes: usize) -> Result<()> {
        let (Place { peer, window, offset }, Endpoint { comm, parent, .. }) = (place, &*self.endpoint);
        let is_put = kind == Command::PUT;
        let wants_reply = !is_put && (mem::take(&mut client.is_unconfirmed[peer]) || kind == Command::GET);
        let header = Header { kind, wants_reply: wants_reply.into(), window, offset, bytes };
        client.message[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        let mut outcome =
            comm.send_tagged(&client.message[..HEADER + if is_put { bytes } else { 0 }], peer, REQUEST);
        if wants_reply && outcome.is_ok() {
            outcome = comm.recv_tagged(&mut client.message[..bytes], Some(peer), REPLY).map(drop);
        }
        // An earlier failure of the parent is the cause.
        outcome.or_else(|error| {
            parent.poison(&Error::new(
                error.kind(),
                format!("a one-sided call to rank {peer} has failed: {error}"),
            ));
            parent.check()
        })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.endpoint.is_closing.store(true, Ordering::Relaxed);
        let _ = self.server.take().map(JoinHandle::join);
    }
}

/// Starts a thread whose error, or panic, fails the communicator.
pub(super) fn spawn_for(
    runtime: &Arc<GpuRuntime>,
    name: &str,
    body: Box<dyn FnOnce() -> Result<()> + Send>,
) -> Result<JoinHandle<()>> {
    let runtime = Arc::clone(runtime);
    let run = move || {
        let outcome = unwind::as_error(runtime.rank, body);
        outcome.unwrap_or_else(|error| runtime.poison(&error));
    };
    spawn(name, Box::new(run))
}

impl Endpoint {
    fn serve(&self) -> Result<()> {
        let (mut message, mut closing_since) = (vec![0; HEADER + PIECE], None);
        loop {
            // It answers what has come already, but a peer that goes on asking must not keep this rank.
            if self.is_closing.load(Ordering::Relaxed)
                && closing_since.get_or_insert_with(Instant::now).elapsed() >= TICK
            {
                return Ok(());
            }
            match self.receive(&mut message) {
                Ok(peer) => self.answer(peer, &mut message).inspect_err(|error| self.comm.poison(error))?,
                // As with any loss of a rank, only a call that needs it fails.
                Err(cause) => {
                    self.parent.no_remote_signals.get_or_init(|| cause);
                    return Ok(());
                }
            }
        }
    }

    /// The sender of the next request, or why there will be no more.
    fn receive(&self, message: &mut Vec<u8>) -> Result<usize> {
        let operation = Operation::RecvTagged { from: None, tag: REQUEST };
        loop {
            let request = self.comm.start_and_wait(operation, mem::take(message), TICK);
            loop {
                if self.is_closing.load(Ordering::Relaxed) {
                    request.cancel();
                }
                if request.wait_timeout(TICK).is_some() {
                    break;
                }
                // The two communicators fail together, and have one timeout.
                self.parent.check().unwrap_or_else(|error| self.comm.poison(&error));
                self.comm.set_timeout(self.parent.patience().1)?;
            }
            let received = request.received();
            match request.wait() {
                Ok(filled) => {
                    *message = filled;
                    return Ok(received.expect("it has succeeded").from);
                }
                Err(Failed { error, buffers }) => {
                    self.comm.status_of_calls()?;
                    // Only this receive has failed. A timeout means that no peer has had a request.
                    if error.kind() != ErrorKind::Timeout {
                        return Err(error!(RankLost, "every other rank has left"));
                    }
                    *message = buffers;
                }
            }
        }
    }

    fn answer(&self, peer: usize, message: &mut [u8]) -> Result<()> {
        let (header, data) = message.split_at_mut(HEADER);
        let Header { kind, wants_reply, window, offset, bytes } = bytemuck::pod_read_unaligned(header);
        let data = &mut data[..bytes];
        if matches!(kind, Command::PUT | Command::GET) {
            // SAFETY: a window names no memory of the caller.
            unsafe { self.copy(kind, Local::Window(window, offset), 0, data) }?;
        }
        // Before the signal, after which this rank may leave.
        if wants_reply != 0 {
            self.comm.send_tagged(&*data, peer, REPLY)?;
        }
        if kind == Command::SIGNAL {
            // Nobody can be waiting for flags that have been freed.
            if let Ok((flag, None)) = lock(&self.parent.targets).find(window, offset, 4, self.parent.rank) {
                // SAFETY: the sender has named a flag, and the lock keeps its window open.
                unsafe { AtomicU32::from_ptr(flag.cast()) }.fetch_add(1, Ordering::Release);
            }
        }
        Ok(())
    }

    /// Puts `data` into `local` after `skipped` bytes, or gets it from there.
    ///
    /// # Safety
    /// Memory that `local` names allows that.
    unsafe fn copy(&self, kind: u32, local: Local<'_>, skipped: usize, data: &mut [u8]) -> Result<()> {
        let targets = lock(&self.parent.targets);
        let (address, device) = match local {
            Local::Memory(address, device) => (address.wrapping_add(skipped), device),
            Local::Window(window, offset) => {
                targets.find(window, offset.saturating_add(skipped), data.len(), self.parent.rank)?
            }
        };
        let (source, destination) =
            if kind == Command::PUT { (data.as_mut_ptr(), address) } else { (address, data.as_mut_ptr()) };
        // SAFETY: by this function's own condition, or since the lock keeps the window open.
        unsafe { copy_shared(device, source, destination, data.len()) }
    }
}
