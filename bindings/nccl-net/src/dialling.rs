//! Connections that are half made. NCCL has no call to give one up, so each is kept with its communicator.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::handshake::Dialler;

/// Stands for one of NCCL's communicators. It points to nothing, so it is safe to use after its end.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Context(usize);

impl Context {
    /// For versions of the interface that have none.
    pub const NONE: Self = Self(0);

    pub fn unique() -> Self {
        Self(next_number() as usize)
    }
}

/// NCCL calls `connect` in a tight loop, so one that has lain for this long has probably been aborted.
const NEGLECT: Duration = Duration::from_secs(1);

/// Finds a dialler again.
pub type Ticket = NonZeroU64;

struct Parked {
    ticket: Ticket,
    context: Context,
    dialler: Box<Dialler>,
    since: Instant,
}

// SAFETY: a dialler has no memory of NCCL's, and libfabric lets any one thread at a time use an endpoint.
unsafe impl Send for Parked {}

fn parked() -> MutexGuard<'static, Vec<Parked>> {
    static PARKED: Mutex<Vec<Parked>> = Mutex::new(Vec::new());
    PARKED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn park(context: Context, dialler: Box<Dialler>) -> Ticket {
    let ticket = Ticket::new(next_number()).expect("the numbers start at 1");
    parked().push(Parked { ticket, context, dialler, since: Instant::now() });
    ticket
}

pub fn resume(ticket: Ticket) -> Option<Box<Dialler>> {
    let mut parked = parked();
    let index = parked.iter().position(|one| one.ticket == ticket)?;
    Some(parked.swap_remove(index).dialler)
}

/// Hangs up on those that an abort has left.
pub fn give_up(context: Context) {
    parked().retain(|one| one.context != context);
}

/// The same for versions that say nothing of an abort. It takes only those that could not connect any more.
pub fn give_up_on_the_neglected() {
    parked().retain(|one| {
        one.context != Context::NONE || one.since.elapsed() < NEGLECT || !one.dialler.is_hung_up()
    });
}
