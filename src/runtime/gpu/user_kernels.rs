//! What the watchdog does for the application's own kernels: it finds the waits that cannot end, and ends them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::memory::{Command, Mailbox, check_range};
use crate::runtime::SignalWait;

/// A peer's last stores have arrived this many milliseconds after it was seen to have gone.
const IN_FLIGHT: i32 = 100;

/// The kernels of one device communicator.
pub(super) struct UserKernels {
    mailbox: Mailbox,
    /// By peer, with the clock at which it was first seen to have gone.
    waits: Vec<(SignalWait, Option<u32>)>,
    has_looked_since_failure: bool,
}

impl UserKernels {
    fn examine(&mut self, runtime: &GpuRuntime, tick: Duration) -> Result<()> {
        let head = self.mailbox.head();
        let clock = head.clock.load(Relaxed).wrapping_add(tick.as_millis() as u32);
        head.clock.store(clock, Release);
        if let Some(fault) = head.fault.read(1) {
            return Err(explain(fault, runtime));
        }
        for ((wait, gone_at), report) in self.waits.iter_mut().zip(self.mailbox.waits()) {
            let report = report.swap(0, Relaxed);
            let Some(waited) = (report as u32).checked_sub(1) else { continue };
            if let Err(error) = wait.check_presence(runtime)
                && ((report >> 32) as u32).wrapping_sub(*gone_at.get_or_insert(clock)) as i32 >= IN_FLIGHT
            {
                return Err(error);
            }
            wait.check_time(runtime, Duration::from_millis(waited.into()))?;
        }
        Ok(())
    }

    /// One look after a failure. The reports that the first finds may be of waits that have ended, but a kernel that
    /// is still waiting writes its report again.
    fn has_stopped(&mut self) -> bool {
        let reports = self.mailbox.waits().iter().fold(0, |all, report| all | report.swap(0, Relaxed));
        std::mem::replace(&mut self.has_looked_since_failure, true) && reports != 0
    }
}

fn explain(fault: Command, runtime: &GpuRuntime) -> Error {
    let (Command { peer, theirs: [limit, value], bytes, .. }, size) = (fault, runtime.size);
    let no_such = |what| format!("there is no {what} {}: its device communicator has {limit}", value as i32);
    let cause = match fault.kind {
        Command::BAD_PEER => format!("peer {peer} is not among the {size} ranks"),
        Command::BAD_SIGNAL => no_such("signal"),
        Command::BAD_BARRIER => no_such("barrier"),
        Command::BAD_RANGE => check_range(value as usize, bytes as usize, limit as usize, peer as usize)
            .map_or_else(|error| error.to_string(), |()| String::new()),
        Command::UNMAPPED => format!("the window of rank {peer} is not mapped on this GPU"),
        Command::MISALIGNED => {
            format!("a packet at offset {value} of rank {peer} is not aligned to 16 bytes")
        }
        _ => "the window is not one of device memory that is registered with its communicator".into(),
    };
    error!(InvalidUsage, "a kernel of rank {} made an invalid call: {cause}", runtime.rank)
}

impl GpuRuntime {
    /// The watchdog uses `mailbox` until [`forget_mailbox`](Self::forget_mailbox).
    pub fn watch_mailbox(self: &Arc<Self>, mailbox: Mailbox) -> Result<()> {
        self.watch()?;
        let waits = (0..self.size).map(|peer| (SignalWait::new(peer, "a kernel's wait or barrier"), None));
        lock(&self.user_kernels).push(UserKernels {
            mailbox,
            waits: waits.collect(),
            has_looked_since_failure: false,
        });
        Ok(())
    }

    pub fn forget_mailbox(&self, mailbox: Mailbox) {
        lock(&self.user_kernels).retain(|kernels| kernels.mailbox != mailbox);
    }

    pub(super) fn examine_user_kernels(&self, tick: Duration) -> Result<()> {
        lock(&self.user_kernels).iter_mut().try_for_each(|kernels| kernels.examine(self, tick))
    }

    pub(super) fn has_device_comm(&self) -> bool {
        !lock(&self.user_kernels).is_empty()
    }

    /// The watchdog's look after a failure: whether a kernel is waiting. It goes on until the streams are let go.
    pub(super) fn has_stopped_user_kernel(&self) -> bool {
        lock(&self.user_kernels).iter_mut().any(UserKernels::has_stopped)
    }

    /// After a failure: makes every wait that is not over return false.
    pub fn release_user_kernels(&self) {
        for kernels in lock(&self.user_kernels).iter() {
            kernels.mailbox.head().released.store(1, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_that_is_reported_again_after_a_failure_has_stopped() {
        let mut memory = vec![0u64; Mailbox::flags_offset(2) / 8];
        // SAFETY: the memory is zeroed, and outlives it.
        let mailbox = unsafe { Mailbox::new(memory.as_mut_ptr().cast(), 2) };
        let mut kernels = UserKernels { mailbox, waits: Vec::new(), has_looked_since_failure: false };
        mailbox.waits().iter().for_each(|report| report.store(1, Relaxed));
        assert!(!kernels.has_stopped() && !kernels.has_stopped());
        mailbox.waits()[1].store(1, Relaxed);
        assert!(kernels.has_stopped());
    }
}
