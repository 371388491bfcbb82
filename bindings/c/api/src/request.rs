//! Requests: groups that run in the background, and that C waits for later.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

use oxccl::Result;
use oxccl::internal::lock;
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::started::Started;
use oxccl_c_shared::table::{Handle, Object, Table};

use crate::status::Status;

/// Empty once a thread has begun to wait for it.
struct Pending(Mutex<Option<Started>>);

impl Pending {
    fn lock(&self) -> MutexGuard<'_, Option<Started>> {
        lock(&self.0)
    }
}

impl Object for Pending {
    const NAME: &str = "request";
    const TAG: u64 = 0xc9 << 48;
}

static REQUESTS: Table<Pending> = Table::new();

pub fn publish(started: Started) -> Result<Handle> {
    REQUESTS.insert(Pending(Mutex::new(Some(started))))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclRequestTest(request: Handle, done: Out<c_int>) -> Status {
    boundary("oxcclRequestTest", || {
        let (request, out) = (REQUESTS.get(request)?, done.named("done")?);
        let mut started = request.lock();
        out.set(started.as_mut().is_some_and(Started::is_done).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclRequestCancel(request: Handle, cancelled: Out<usize>) -> Status {
    boundary("oxcclRequestCancel", || {
        let (request, out) = (REQUESTS.get(request)?, cancelled.named("cancelled")?);
        out.set(request.lock().as_ref().map_or(0, Started::cancel));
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
