//! Calls that have started, and that C waits for later.

use std::ffi::c_int;
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl::{Error, RawBuffers, Request, Result};

use crate::abi::Out;
use crate::status::{Status, boundary};
use crate::table::{Handle, Object, Table};

/// The calls of one group.
#[derive(Default)]
pub struct Started {
    calls: Vec<Request<RawBuffers>>,
    first_error: Option<Error>,
}

impl Started {
    pub fn push(&mut self, call: Request<RawBuffers>) {
        self.calls.push(call);
    }

    /// Records how a step that has already finished went.
    pub fn note(&mut self, outcome: Result<()>) {
        self.first_error = self.first_error.take().or(outcome.err());
    }

    pub fn merge(&mut self, other: Self) {
        self.calls.extend(other.calls);
        self.first_error = self.first_error.take().or(other.first_error);
    }

    /// Waits for every call, also after one has failed.
    pub fn wait(mut self) -> Result<()> {
        for call in mem::take(&mut self.calls) {
            self.note(call.wait().map(drop).map_err(Error::from));
        }
        self.first_error.map_or(Ok(()), Err)
    }

    pub fn publish(self) -> Result<Handle> {
        REQUESTS.insert(Pending(Mutex::new(Some(self))))
    }
}

/// Empty once a thread has begun to wait for it.
struct Pending(Mutex<Option<Started>>);

impl Pending {
    fn lock(&self) -> MutexGuard<'_, Option<Started>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Pending {
    const NAME: &str = "request";
    const TAG: u64 = 0xc9 << 48;
}

static REQUESTS: Table<Pending> = Table::new();

#[unsafe(no_mangle)]
extern "C" fn oxcclRequestTest(request: Handle, done: Out<c_int>) -> Status {
    boundary("oxcclRequestTest", || {
        let (request, place) = (REQUESTS.get(request)?, done.named("done")?);
        let started = request.lock();
        place.set(started.as_ref().is_some_and(|started| started.calls.iter().all(Request::is_done)).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclRequestWait(request: Handle) -> Status {
    boundary("oxcclRequestWait", || {
        let request = REQUESTS.get(request)?;
        request.close()?;
        let started = request.lock().take();
        started.map_or(Ok(()), Started::wait)
    })
}
