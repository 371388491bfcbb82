//! What an `ncclComm_t` stands for. It exists, to be polled and aborted, before its communicator does.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use oxccl::{Communicator, Error, Joining, Result};
use oxccl_c_shared::boundary::{Code, remember, report};
use oxccl_c_shared::comm::{self, COMMS, Comm};
use oxccl_c_shared::table::{Handle, Object, Ref, Table};

use crate::environment;
use crate::gpu::Gpu;
use crate::status::Status;

/// Aligned as a [`Comm`] is, and for the same reason.
#[repr(align(128))]
pub struct Rank {
    pub gpu: Gpu,
    pub is_blocking: bool,
    /// The last window that is not on a GPU, or null. It stands for a buffer in a wait for a signal, which names none.
    pub host_window: AtomicPtr<u8>,
    joining: Option<Joining>,
    /// The handle in [`COMMS`], once the start-up has ended.
    comm: OnceLock<Result<Handle>>,
    is_finalizing: AtomicBool,
    /// The program has ended the communicator's calls on purpose, so that is no error to report.
    is_revoked: AtomicBool,
    has_logged: AtomicBool,
}

impl Object for Rank {
    const NAME: &str = "communicator";
    const TAG: u64 = 0xe1 << 48;
}

pub static RANKS: Table<Rank, 8192> = Table::new();

/// The handle in [`COMMS`] for one of NCCL's. It waits for the start-up.
pub fn comm_handle(rank: Handle) -> Result<Handle> {
    RANKS.get(rank)?.handle_of_comm()
}

impl Rank {
    pub fn joining(joining: Joining, gpu: Gpu, is_blocking: bool) -> Self {
        Self::new(Some(joining), gpu, is_blocking)
    }

    pub fn of(core: Communicator, gpu: Gpu, is_blocking: bool) -> Result<Self> {
        let rank = Self::new(None, gpu, is_blocking);
        rank.comm.get_or_init(|| rank.keep(core)).clone().map(|_| rank)
    }

    fn new(joining: Option<Joining>, gpu: Gpu, is_blocking: bool) -> Self {
        let (is_finalizing, is_revoked, has_logged, host_window, comm) = Default::default();
        Self { gpu, is_blocking, host_window, joining, comm, is_finalizing, is_revoked, has_logged }
    }

    fn keep(&self, core: Communicator) -> Result<Handle> {
        COMMS.insert(Comm::new(core, self.gpu.ordinal()))
    }

    fn handle_of_comm(&self) -> Result<Handle> {
        let wait = || self.keep(self.joining.as_ref().expect("a rank has joined or is joining").wait()?);
        self.comm.get_or_init(wait).clone()
    }

    /// The communicator. It waits for the start-up.
    pub fn comm(&self) -> Result<Ref<Comm>> {
        COMMS.get(self.handle_of_comm()?)
    }

    pub fn comm_if_joined(&self) -> Option<Handle> {
        self.comm.get()?.clone().ok()
    }

    fn is_joining(&self) -> bool {
        self.comm.get().is_none() && self.joining.as_ref().is_some_and(|joining| !joining.is_done())
    }

    /// What has ended the communicator, or whether it is busy starting or finishing. It needs no peer.
    pub fn state(&self) -> Result<Status> {
        if self.is_joining() {
            return Ok(Status::InProgress);
        }
        let core = &self.comm()?.core;
        // Read before the error state, so that a call cannot fail unseen between the two.
        let is_busy = self.is_finalizing.load(Ordering::Relaxed) && !core.is_idle();
        // An idle rank does not report a dead peer: that peer may have called `_exit` after its last call,
        // and a watchdog would end this rank for it.
        if !(self.is_revoked() || core.is_idle() && core.status_of_calls().is_ok()) {
            core.status()?;
        }
        Ok(if is_busy { Status::InProgress } else { Status::Success })
    }

    /// The code of an error from [`state`](Self::state). Programs poll that, so it is logged only once.
    pub fn explain(&self, error: Error) -> Status {
        let error = environment::with_nccl_names(error);
        if self.has_logged.swap(true, Ordering::Relaxed) {
            remember(error.message());
        } else {
            report("ncclCommGetAsyncError", error.message());
        }
        Status::of(error.kind())
    }

    pub fn finalize(&self) -> Result<Status> {
        if self.is_blocking {
            let outcome = self.comm()?.core.flush();
            return if self.is_revoked() { Ok(Status::Success) } else { outcome.map(Status::from) };
        }
        self.is_finalizing.store(true, Ordering::Relaxed);
        self.state()
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }

    pub fn mark_revoked(&self) {
        self.is_revoked.store(true, Ordering::Relaxed);
    }

    /// Aborts the start-up if it is under way, and else destroys the communicator.
    pub fn leave(&self, before_release: fn(&Ref<Comm>)) -> Result<()> {
        if self.is_joining() {
            self.joining.iter().for_each(Joining::abort);
        }
        // There is nothing to destroy if the start-up has failed, or if this has been done already.
        let handle = self.handle_of_comm().ok().filter(|&handle| COMMS.try_get(handle).is_some());
        handle.map_or(Ok(()), |handle| comm::destroy(handle, before_release))
    }
}

impl Drop for Rank {
    /// Destroys the communicator of a rank that never got a handle.
    fn drop(&mut self) {
        let _ = self.leave(|_| ());
    }
}
