//! Writing a trace. The file is mapped, so a record costs one reading of the clock, and survives `kill -9`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, process};

use bytemuck::Zeroable;
use oxccl_backend::{Error, Result, error};
use oxccl_os::Mapping;

use super::format::{EXTENSION, Event, Header, MAGIC, NUMBER_BITS, Record, VERSION};
use crate::config::backends::CAN_TRACE;
use crate::config::format::quoted;
use crate::config::log::{Level, log};

/// How many records ahead to prefetch: more than a short call writes.
const LOOKAHEAD: usize = 16;

pub(crate) struct Recorder {
    mapping: Mapping,
    capacity: usize,
    next: usize,
    written: u64,
}

impl Recorder {
    /// Creates a trace of `bytes` in `folder`. A failure is only logged, so that it does not fail the job.
    #[cold]
    pub fn open(folder: &str, bytes: usize, communicator: u64, rank: usize, size: usize) -> Option<Self> {
        let mut header = Header { magic: MAGIC, version: VERSION, communicator, ..Header::zeroed() };
        (header.process, header.rank, header.size) = (process::id(), rank as u32, size as u32);
        let complain =
            |error: &_| log!(Level::Error, "rank {rank} writes no trace to {}: {error}", quoted(folder));
        Self::create(Path::new(folder), bytes, header).inspect_err(complain).ok()
    }

    fn create(folder: &Path, bytes: usize, mut header: Header) -> Result<Self> {
        if !CAN_TRACE {
            return Err(error!(InvalidUsage, "this build lacks the feature trace"));
        }
        fs::create_dir_all(folder).map_err(|cause| Error::system("make the folder", cause))?;
        let path = folder.join(format!("{:016x}-{}.{EXTENSION}", header.communicator, header.rank));
        let file = File::create_new(&path).map_err(|cause| Error::system("make the file", cause))?;
        let mapping = reserve(&file, bytes).and_then(|()| Mapping::new(&file, 0, bytes));
        let mapping = mapping.inspect_err(|_| _ = fs::remove_file(&path))?;

        let capacity = (bytes - size_of::<Header>()) / size_of::<Record>();
        let put = |field: &mut [u8], text: &[u8]| {
            field.iter_mut().zip(text.trim_ascii()).for_each(|(to, from)| *to = *from)
        };
        put(&mut header.host, rustix::system::uname().nodename().to_bytes());
        put(&mut header.boot, &fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        header.capacity = capacity as u64;
        header.to_wall_clock = now(libc::CLOCK_REALTIME).wrapping_sub(now(libc::CLOCK_MONOTONIC)) as i64;
        // SAFETY: the mapping is new, aligned and longer than a header. Zeroing takes the page faults now.
        unsafe {
            mapping.address().write_bytes(0, bytes);
            mapping.address().cast::<Header>().write(header);
        }
        Ok(Self { mapping, capacity, next: 0, written: 0 })
    }

    /// Notes that something has just happened to call `number` of `queue`.
    #[inline(never)]
    pub fn record(&mut self, event: Event, queue: usize, number: u64, details: [u64; 2]) {
        let key = event as u64 | (queue as u64) << 8 | number << (u64::BITS - NUMBER_BITS);
        let (header, record) = (self.header(), Record { time: now(libc::CLOCK_MONOTONIC), key, details });
        self.written += 1;
        // SAFETY: the ring follows the header, and only this writes either. The count goes last, so that a
        // killed rank leaves no half-written record among those that it counts.
        unsafe {
            header.add(1).cast::<Record>().add(self.next).write(record);
            AtomicU64::from_ptr(&raw mut (*header).written).store(self.written, Ordering::Release);
        }
        self.next = if self.next + 1 == self.capacity { 0 } else { self.next + 1 };
        // A store that missed the cache would hold up the flags that are written after it.
        crate::config::backends::shm::prefetch_for_writing(
            header.wrapping_add(1).cast::<Record>().wrapping_add(self.next + LOOKAHEAD).cast(),
        );
    }

    fn header(&self) -> *mut Header {
        self.mapping.address().cast()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // SAFETY: the header is mapped, and only this writes it.
        unsafe { (*self.header()).is_closed = 1 };
    }
}

/// Allocates the file's blocks now. Otherwise a write to the mapping would raise SIGBUS if the disk were
/// full.
fn reserve(file: &File, bytes: usize) -> Result<()> {
    oxccl_os::grow_file(file, bytes as u64)?;
    // SAFETY: it touches no memory.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
        0 => Ok(()),
        code => Err(Error::system("reserve room for the file", io::Error::from_raw_os_error(code))),
    }
}

#[inline(always)]
fn now(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
