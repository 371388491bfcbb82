//! A rank of a job, as its own closure sees it.

use std::cell::Cell;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::{env, ptr, thread};

use oxccl::{Communicator, Result, UniqueId, settings};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::events::{self, Events};
use crate::job::ASSIGNMENT;

pub struct Rank {
    pub index: usize,
    pub size: usize,
    events: Events,
    is_thread: bool,
}

impl Rank {
    /// The job's communicator.
    pub fn join(&self) -> Communicator {
        if !self.is_thread {
            return Communicator::from_env().unwrap();
        }
        Communicator::join(&self.id(), self.index, self.size).unwrap()
    }

    /// The id in the rank's environment, which works only on one host.
    pub fn id(&self) -> UniqueId {
        env::var(settings::ID).unwrap().parse().unwrap()
    }

    /// Joins as under a framework: one rank makes an id, and hands it to all.
    pub fn try_join_across(&self) -> Result<Communicator> {
        if self.index == 0 {
            self.signal_with("id", &UniqueId::new().unwrap().to_string());
        }
        Communicator::join(&self.wait_for("id").parse().unwrap(), self.index, self.size)
    }

    pub fn join_across(&self) -> Communicator {
        self.try_join_across().unwrap()
    }

    /// A barrier that needs no communicator.
    pub fn meet(&self) {
        thread_local!(static MEETINGS: Cell<usize> = const { Cell::new(0) });
        self.meet_at(&format!("meeting {}", MEETINGS.replace(MEETINGS.get() + 1)));
    }

    /// Like [`meet`](Self::meet), with a name. Each rank signals the event "`name` INDEX".
    pub fn meet_at(&self, name: &str) {
        self.signal(&format!("{name} {}", self.index));
        (0..self.size).for_each(|rank| drop(self.wait_for(&format!("{name} {rank}"))));
    }

    /// Waits until the supervisor has seen all ranks get here, and has done [its part](crate::Running::at).
    pub fn pause(&self, place: &str) {
        self.signal(&format!("{place} {}", self.index));
        self.wait_for(place);
    }

    /// Tells the supervisor and the other ranks of an event. It stays signalled.
    pub fn signal(&self, event: &str) {
        self.signal_with(event, "");
    }

    /// Like [`signal`](Self::signal), with text for those who wait.
    pub fn signal_with(&self, event: &str, text: &str) {
        self.events.signal(event, text);
    }

    /// Waits for an event, and returns its text. The job's deadline bounds the wait.
    pub fn wait_for(&self, event: &str) -> String {
        events::poll(|| self.events.text(event))
    }

    /// Whether an event has been signalled.
    pub fn has_heard(&self, event: &str) -> bool {
        self.events.text(event).is_some()
    }

    /// Does nothing until it is killed.
    pub fn hang(&self) -> ! {
        loop {
            thread::park();
        }
    }

    /// A folder that the job shares, and that goes with it.
    pub fn folder(&self) -> &Path {
        self.events.folder()
    }

    /// A counter that the job shares, for a barrier that no transport takes part in. It starts at zero.
    pub fn shared_counter(&self) -> &'static AtomicUsize {
        let file =
            File::options().read(true).append(true).create(true).open(self.folder().join("counter")).unwrap();
        let (bytes, access) = (size_of::<AtomicUsize>(), ProtFlags::READ | ProtFlags::WRITE);
        file.set_len(bytes as u64).unwrap();
        // SAFETY: the mapping is new, starts as zeros, and is never removed.
        unsafe { &*mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0).unwrap().cast() }
    }

    /// A rank that is a thread of this process.
    pub(crate) fn thread(&self, index: usize, size: usize) -> Self {
        Self { index, size, events: Events::new(self.folder()), is_thread: true }
    }

    /// If this process is a rank: the number of its job, and itself.
    pub(crate) fn assigned() -> Option<(usize, Self)> {
        let assignment = env::var(ASSIGNMENT).ok()?;
        let mut fields = assignment.splitn(4, ' ');
        let [job, index, size] = [(); 3].map(|()| fields.next().unwrap().parse().unwrap());
        Some((
            job,
            Self { index, size, events: Events::new(fields.next().unwrap().as_ref()), is_thread: false },
        ))
    }

    /// The event by which a rank shows that it has reached its closure.
    pub(crate) fn entered(index: usize) -> String {
        format!("rank {index} has entered its closure")
    }
}
