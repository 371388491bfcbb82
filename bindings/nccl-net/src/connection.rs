//! One end of a connection, and its requests.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_backend::{DmaBuf, Error, Result, error};
use oxccl_ofi::Pair;

use crate::liveness::{HOST_TIMEOUT, PeerMonitor};
use crate::log;

/// `NCCL_NET_MAX_REQUESTS`.
pub const MAX_REQUESTS: usize = 32;

/// Memory of NCCL's.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: *mut u8,
    pub bytes: usize,
}

impl Span {
    pub const EMPTY: Self = Self { address: std::ptr::null_mut(), bytes: 0 };

    fn overlaps(self, other: Self) -> bool {
        self.address < other.address.wrapping_add(other.bytes)
            && other.address < self.address.wrapping_add(self.bytes)
    }
}

/// What a request does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    Send,
    Receive,
    /// A receive whose memory a GPU polls: it takes a flag to mean that the bytes before it have arrived. No
    /// provider promises to write in that order, so the message arrives in a bounce buffer and is copied.
    PolledReceive,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Free,
    Pending(RequestKind, Span),
    /// With the length of its message.
    Finished(usize),
}

#[derive(Default)]
struct Request {
    state: State,
    /// The bounce buffer of a polled receive. Only its capacity is used.
    bounce: Vec<u64>,
}

impl Request {
    fn finish(&mut self, received: usize) {
        let State::Pending(kind, span) = self.state else { return };
        if kind == RequestKind::PolledReceive {
            // SAFETY: the provider has written that many bytes, which fit the memory that NCCL vouched for.
            unsafe { copy_in_order(self.bounce.as_ptr(), Span { bytes: received, ..span }) };
        }
        self.state = State::Finished(if kind == RequestKind::Send { span.bytes } else { received });
    }
}

/// Writes whole words, each visible only after those before it.
///
/// # Safety
/// Both are valid for the length of `target`, and aligned for words.
unsafe fn copy_in_order(source: *const u64, target: Span) {
    let (words, rest) = (target.bytes / 8, target.bytes % 8);
    // SAFETY: guaranteed by the caller.
    unsafe {
        for word in 0..words {
            AtomicU64::from_ptr(target.address.cast::<u64>().add(word))
                .store(*source.add(word), Ordering::Release);
        }
        target.address.add(8 * words).copy_from_nonoverlapping(source.add(words).cast(), rest);
    }
}

/// Fields are dropped in this order, so transfers have stopped when their memory goes.
pub struct Connection {
    /// The endpoint, or the error that closed it.
    pair: Result<Pair>,
    pub monitor: PeerMonitor,
    requests: [Request; MAX_REQUESTS],
}

impl Connection {
    pub fn new(pair: Pair, monitor: PeerMonitor) -> Self {
        Self { pair: Ok(pair), monitor, requests: Default::default() }
    }

    /// Returns the index of a new request, or none if it must be tried again.
    ///
    /// # Safety
    /// The memory stays valid until the request has finished, or it is deregistered, or this is dropped.
    pub unsafe fn post(&mut self, mut kind: RequestKind, span: Span) -> Result<Option<usize>> {
        let free = self.requests.iter().position(|request| matches!(request.state, State::Free));
        if let (Some(index), Ok(pair)) = (free, &mut self.pair) {
            let (request, token) = (&mut self.requests[index], index as u64);
            if kind == RequestKind::PolledReceive && pair.is_on_device(span.address, span.bytes) {
                return Err(error!(
                    InvalidUsage,
                    "the GPU polls a receive in its own memory: set OXCCL_OFI_DEVICE_MEMORY=off"
                ));
            }
            if kind == RequestKind::PolledReceive
                && (span.bytes == 0 || !span.address.cast::<u64>().is_aligned())
            {
                kind = RequestKind::Receive;
            }
            // SAFETY: guaranteed by the caller. The bounce buffer is left alone while the request is pending.
            let posted = unsafe {
                match kind {
                    RequestKind::Send => pair.send(span.address, span.bytes, token),
                    RequestKind::Receive => {
                        pair.receive(span.address, span.bytes, token);
                        Ok(())
                    }
                    RequestKind::PolledReceive => {
                        request.bounce.reserve(span.bytes.div_ceil(8));
                        pair.receive(request.bounce.as_mut_ptr().cast(), span.bytes, token);
                        Ok(())
                    }
                }
            };
            posted.map_err(|cause| self.fail(&cause))?;
            self.requests[index].state = State::Pending(kind, span);
            return Ok(Some(index));
        }
        // It reports the error that has closed the connection, if one has.
        self.poll().map(|()| None)
    }

    /// Ends the request if it has finished, and returns the length of its message.
    pub fn test(&mut self, index: usize) -> Result<Option<usize>> {
        let polled = match self.requests[index].state {
            State::Free => return Err(error!(InvalidUsage, "a request was tested after it had ended")),
            State::Pending(..) => self.poll(),
            State::Finished(_) => Ok(()),
        };
        let State::Finished(bytes) = self.requests[index].state else { return polled.map(|()| None) };
        self.requests[index].state = State::Free;
        Ok(Some(bytes))
    }

    /// # Safety
    /// The memory stays valid until it is deregistered, or this is dropped.
    pub unsafe fn register(&mut self, span: Span) -> Result<()> {
        let pair = self.pair.as_mut().map_err(|cause| cause.clone())?;
        // SAFETY: guaranteed by the caller.
        if let Err(cause) = unsafe { pair.register(span.address, span.bytes) } {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn(&format!("messages are copied, which is slower: {cause}")));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_device(&mut self, memory: &DmaBuf) -> Result<()> {
        let pair = self.pair.as_mut().map_err(|cause| cause.clone())?;
        // SAFETY: guaranteed by the caller. If a request is using the memory, `deregister` drops the pair.
        unsafe { pair.register_device(memory) }.map_err(|cause| {
            Error::new(cause.kind(), format!("{cause}; OXCCL_OFI_DEVICE_MEMORY=off has NCCL use host memory"))
        })
    }

    /// Afterwards nothing touches the memory. NCCL frees it next, even if it has aborted with requests pending.
    pub fn deregister(&mut self, span: Span) {
        let uses_it =
            |request: &Request| matches!(request.state, State::Pending(_, own) if own.overlaps(span));
        if self.requests.iter().any(uses_it) {
            self.fail(&error!(InvalidUsage, "memory was deregistered while a request used it"));
        }
        if let Ok(pair) = &mut self.pair {
            pair.deregister(span.address, span.bytes);
        }
    }

    fn poll(&mut self) -> Result<()> {
        let (pair, mut is_idle) = (self.pair.as_mut().map_err(|cause| cause.clone())?, true);
        let mut outcome = pair.poll(|token, bytes| {
            self.requests[token as usize].finish(bytes);
            is_idle = false;
        });
        if is_idle {
            outcome = outcome.and_then(|()| self.monitor.note_idleness(|| pair.may_finish()));
        } else {
            self.monitor.note_progress();
        }
        outcome.map_err(|cause| self.fail(&cause))
    }

    /// Stops every transfer, and tells the peer. Later calls get the first error.
    #[cold]
    fn fail(&mut self, cause: &Error) -> Error {
        let cause = match &self.pair {
            Ok(_) => Error::new(cause.kind(), self.monitor.with_peer(cause.message())),
            Err(first) => first.clone(),
        };
        self.pair = Err(cause.clone());
        self.monitor.shut_down();
        cause
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let is_pending = |request: &Request| matches!(request.state, State::Pending(..));
        if let Ok(pair) = &self.pair
            && !self.requests.iter().any(is_pending)
        {
            pair.flush(HOST_TIMEOUT);
            self.monitor.say_goodbye();
        }
    }
}
