//! What a call waits for before it may touch its buffers: its turn in a stream, and its scalar.

use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_backend::{Mark, Result, Reuse};

use super::Job;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Admitted,
    AwaitingTurn,
    FetchingScalar(Option<Mark>),
}

#[derive(Default)]
pub(super) struct Admission {
    stage: Stage,
    /// An atomic, since a device writes it while this is borrowed.
    scalar: Box<AtomicU64>,
}

impl Admission {
    #[inline(always)]
    pub fn begin(&mut self, job: &Job) {
        if job.hold().is_some()
            || job.call().is_some_and(|call| call.scale_is_address || call.device.is_some())
        {
            self.stage = Stage::AwaitingTurn;
        }
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.stage != Stage::Admitted
    }

    pub fn awaits_turn(&self) -> bool {
        self.stage == Stage::AwaitingTurn
    }

    /// Returns whether the job may go on. If so, its scale is a value.
    #[cold]
    pub fn poll(&mut self, job: &mut Job) -> Result<bool> {
        if self.awaits_turn() && !job.hold().map_or(Ok(true), |hold| hold.is_reached())? {
            return Ok(false);
        }
        if let Some(call) = job.call_mut().filter(|call| call.scale_is_address) {
            if self.awaits_turn() {
                self.scalar.store(0, Ordering::Relaxed);
                let source = std::ptr::with_exposed_provenance(call.scale as usize);
                let (destination, bytes) = (self.scalar.as_ptr().cast(), call.data_type.size());
                // SAFETY: whoever made the scalar vouched for it, and the job outlasts the device's work.
                self.stage = Stage::FetchingScalar(unsafe {
                    match call.device() {
                        Some(device) => {
                            device.copy(source, destination, bytes, Reuse::Soon)?;
                            device.mark()?
                        }
                        None => {
                            destination.copy_from_nonoverlapping(source, bytes);
                            None
                        }
                    }
                });
            }
            if let (Stage::FetchingScalar(Some(mark)), Some(device)) = (self.stage, call.device())
                && !device.has_reached(mark)?
            {
                return Ok(false);
            }
            (call.scale, call.scale_is_address) = (self.scalar.load(Ordering::Acquire), false);
        }
        self.stage = Stage::Admitted;
        Ok(true)
    }
}
