//! Noticing that a context has failed. Its kernels then just stop, and write no more flags.
//!
//! Only the driver knows, and to ask it can block for as long as the application waits there for us. So a
//! thread is started to ask, when a wait has lasted.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use oxccl_backend::{Error, Result, error};

use crate::call::{check, spawn};
use crate::chip::{Chip, Site};
use crate::sys::{self, CUresult};

const PATIENCE_MILLISECONDS: u64 = 250;

#[derive(Default)]
pub struct Watch {
    /// For each context.
    is_asking: [AtomicBool; 2],
    fault: OnceLock<Error>,
}

/// When to ask next, in milliseconds, or 0 while nothing is awaited.
#[derive(Default)]
pub struct Wait(AtomicU64);

impl Wait {
    /// Passes on whether what is awaited has come, unless it never will.
    pub fn note(&self, has_come: bool, chip: &'static Chip) -> Result<bool> {
        static EPOCH: OnceLock<Instant> = OnceLock::new();
        if has_come {
            self.0.store(0, Ordering::Relaxed);
            return Ok(true);
        }
        let (now, due) =
            (EPOCH.get_or_init(Instant::now).elapsed().as_millis() as u64, self.0.load(Ordering::Relaxed));
        if now >= due {
            self.0.store(now + PATIENCE_MILLISECONDS, Ordering::Relaxed);
            if due != 0 {
                ask_later(chip);
            }
        }
        chip.watch.fault.get().map_or(Ok(false), |fault| Err(fault.clone()))
    }
}

fn ask_later(chip: &'static Chip) {
    let (Ok(sites), Watch { is_asking, fault }) = (chip.sites(), &chip.watch) else { return };
    for (site, is_asking) in [sites.primary, sites.own].into_iter().zip(is_asking) {
        let body = move || {
            if let Err(cause) = ask(site) {
                let name = &chip.name;
                fault.get_or_init(|| {
                    error!(
                        Device,
                        "{name} has failed, in a kernel of the application's or on a bad buffer: {cause}"
                    )
                });
            }
            is_asking.store(false, Ordering::Release);
        };
        if !is_asking.swap(true, Ordering::Acquire) && !spawn(Box::new(body)) {
            is_asking.store(false, Ordering::Release);
        }
    }
}

fn ask(site: Site) -> Result<()> {
    let _entered = site.context.enter()?;
    // SAFETY: the stream is of this context.
    match unsafe { sys::cuStreamQuery(site.stream.0) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(()),
        result => check(result, "cuStreamQuery"),
    }
}
