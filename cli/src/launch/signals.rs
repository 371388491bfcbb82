//! Signals, taken one at a time from the kernel's queue, with no handlers.

use std::ffi::CStr;
use std::time::Instant;
use std::{io, mem, ptr};

use rustix::process::{self, Pid, Signal};

/// The signals that ask a program to end.
pub const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const OTHERS: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::WINCH, Signal::TSTP, Signal::CONT];

pub enum Event {
    /// A child has changed state. If several did at once, this is the first.
    Child(Option<Pid>),
    Signal(Signal),
    Deadline,
}

#[derive(Clone, Copy)]
pub struct Mask(libc::sigset_t);

impl Mask {
    fn of(signals: impl IntoIterator<Item = Signal>) -> Self {
        // SAFETY: a set is plain data, and these calls only write to it.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal.as_raw()));
            Self(set)
        }
    }

    /// Changes this thread's mask, and returns the old one.
    fn apply(&self, how: libc::c_int) -> io::Result<Self> {
        let mut old = Self::of([]);
        // SAFETY: both sets are valid.
        match unsafe { libc::pthread_sigmask(how, &self.0, &mut old.0) } {
            0 => Ok(old),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    pub fn restore(&self) -> io::Result<()> {
        self.apply(libc::SIG_SETMASK).map(drop)
    }
}

pub struct Signals {
    blocked: Mask,
    original: Mask,
}

impl Signals {
    /// Blocks signals, so that [`next`](Self::next) receives them. One that is ignored, as under `nohup`,
    /// stays ignored.
    pub fn block() -> io::Result<Self> {
        // SAFETY: it installs no handler. Were this signal ignored, the ranks' statuses would be lost.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        let forwarded = ENDING.into_iter().chain(OTHERS).filter(|&signal| !is_ignored(signal));
        let blocked = Mask::of(forwarded.chain([Signal::CHILD]));
        Ok(Self { blocked, original: blocked.apply(libc::SIG_BLOCK)? })
    }

    pub fn original_mask(&self) -> Mask {
        self.original
    }

    pub fn next(&self, deadline: Option<Instant>) -> io::Result<Event> {
        loop {
            let timeout = deadline.map(|deadline| {
                let left = deadline.saturating_duration_since(Instant::now());
                libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }
            });
            let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
            // SAFETY: the pointers are valid or null, and any bits are a valid `siginfo_t`.
            let (number, sender) = unsafe {
                let mut info = mem::zeroed();
                (libc::sigtimedwait(&self.blocked.0, &mut info, timeout), info.si_pid())
            };
            let error = io::Error::last_os_error();
            return match (Signal::from_named_raw(number), error.kind()) {
                (Some(Signal::CHILD), _) => Ok(Event::Child(Pid::from_raw(sender))),
                (Some(signal), _) => Ok(Event::Signal(signal)),
                (None, io::ErrorKind::WouldBlock) => Ok(Event::Deadline),
                (None, io::ErrorKind::Interrupted) => continue,
                (None, _) => Err(error),
            };
        }
    }
}

/// Has `signal` take its default action on this process.
pub fn raise(signal: Signal) -> io::Result<()> {
    Mask::of([signal]).apply(libc::SIG_UNBLOCK)?;
    Ok(process::kill_process(process::getpid(), signal)?)
}

/// Such as `signal 9 (Killed)`.
pub fn describe(number: i32) -> String {
    // SAFETY: it gives a string for any number, which no other thread is there to overwrite.
    let name = unsafe { CStr::from_ptr(libc::strsignal(number)) };
    format!("signal {number} ({})", name.to_string_lossy())
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: an action is plain data, and with no new one the call only reads the old.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
