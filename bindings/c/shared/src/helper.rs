//! A thread that does the part of a group that blocks.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::{mem, panic};

use oxccl::Result;

use crate::started::Started;

/// The thread blocks all signals. Set-up writes to the caller's memory, so dropping this, even in a panic,
/// joins the thread.
pub struct Helper {
    thread: Option<JoinHandle<()>>,
    started: Arc<Mutex<Started>>,
}

impl Helper {
    pub fn spawn(work: impl FnOnce() -> Started + Send + 'static) -> Result<Self> {
        let started = Arc::<Mutex<Started>>::default();
        let theirs = Arc::clone(&started);
        let body = move || *theirs.lock().expect("it is locked here first") = work();
        Ok(Self { thread: Some(oxccl::internal::spawn("oxccl-group", Box::new(body))?), started })
    }

    pub fn join(mut self) -> Started {
        if let Some(Err(payload)) = self.thread.take().map(JoinHandle::join) {
            panic::resume_unwind(payload);
        }
        mem::take(&mut self.started.lock().expect("the thread did not panic"))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::group;

    fn is_blocked(signal: i32) -> bool {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
    }

    #[test]
    fn the_set_up_of_a_group_takes_no_signals_and_its_caller_still_does() {
        let work = || Err(oxccl::backend::error!(Aborted, "blocked: {}", is_blocked(libc::SIGUSR1)));
        group::open();
        group::set_up(None, work).unwrap();
        assert_eq!(group::end().unwrap_err().message(), "blocked: true");
        assert!(!is_blocked(libc::SIGUSR1));
    }
}
