//! Connection attempts in progress. NCCL has no call to cancel one, so each is kept with its communicator.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use oxccl_os::process::lock;

use crate::handshake::Connector;

/// Identifies one of NCCL's communicators. It is not a pointer, so it is safe to use after that has been
/// destroyed.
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

/// NCCL calls `connect` in a tight loop, so an attempt that has been idle for this long has probably been
/// aborted.
const STALE_AFTER: Duration = Duration::from_secs(1);

/// Identifies a parked [`Connector`].
pub type ConnectorId = NonZeroU64;

struct Parked {
    id: ConnectorId,
    context: Context,
    connector: Box<Connector>,
    since: Instant,
}

// SAFETY: a connector refers to none of NCCL's memory, and libfabric lets any one thread at a time use an
// endpoint.
unsafe impl Send for Parked {}

fn parked() -> MutexGuard<'static, Vec<Parked>> {
    static PARKED: Mutex<Vec<Parked>> = Mutex::new(Vec::new());
    lock(&PARKED)
}

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn park(context: Context, connector: Box<Connector>) -> ConnectorId {
    let id = ConnectorId::new(next_number()).expect("the numbers start at 1");
    parked().push(Parked { id, context, connector, since: Instant::now() });
    id
}

pub fn resume(id: ConnectorId) -> Option<Box<Connector>> {
    let mut parked = parked();
    let index = parked.iter().position(|one| one.id == id)?;
    Some(parked.swap_remove(index).connector)
}

/// Closes the attempts that an aborted communicator has left.
pub fn drop_all(context: Context) {
    parked().retain(|one| one.context != context);
}

/// Like [`drop_all`], for versions of the interface that report no abort. It closes only attempts whose
/// listener has gone.
pub fn drop_stale() {
    parked().retain(|one| {
        one.context != Context::NONE || one.since.elapsed() < STALE_AFTER || !one.connector.is_hung_up()
    });
}
