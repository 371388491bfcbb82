//! Noticing that a context has failed. Its kernels then just stop, and write no more flags.
//!
//! Only the driver knows, and to ask it can block for as long as the application waits there for a kernel of ours. So
//! a thread is started to ask.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result, error};

use crate::call::{check, lock};
use crate::chip::Chip;
use crate::sys::{self, CUresult};

const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Watch {
    questions: Mutex<Questions>,
    fault: OnceLock<Error>,
}

#[derive(Default)]
struct Questions {
    is_asking: bool,
    answered_at: Option<Instant>,
}

impl Watch {
    /// Fails if an earlier question has found a fault. It asks again if it is time to.
    pub fn check(&'static self, chip: &'static Chip) -> Result<()> {
        let mut questions = lock(&self.questions);
        if !questions.is_asking && questions.answered_at.is_none_or(|at| at.elapsed() >= INTERVAL) {
            let body = move || {
                if let Err(cause) = ask(chip) {
                    let why = "in a kernel of the application's or on a bad buffer";
                    self.fault.get_or_init(|| error!(Device, "{} has failed, {why}: {cause}", chip.name));
                }
                *lock(&self.questions) = Questions { is_asking: false, answered_at: Some(Instant::now()) };
            };
            questions.is_asking = oxccl_os::process::spawn("oxccl-cuda", Box::new(body)).is_ok();
        }
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }
}

fn ask(chip: &Chip) -> Result<()> {
    let (stream, _entered) = (chip.copy_stream()?, chip.primary()?.enter()?);
    // SAFETY: the stream is of this context.
    match unsafe { sys::cuStreamQuery(stream) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(()),
        result => check(result, "cuStreamQuery"),
    }
}
