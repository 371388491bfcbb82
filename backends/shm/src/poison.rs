//! The first error of a communicator, which every rank sees.

use oxccl_backend::{Error, ErrorKind};

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};

/// Names the rank whose [`Report`] holds the first error.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Poison(AtomicU32);

impl Poison {
    /// Records `rank` as the reporter and returns true, unless there already is one. Either way, `rank` may
    /// afterwards overwrite buffers that its peers were reading in place.
    pub fn raise(&self, rank: usize, write_report: impl FnOnce()) -> bool {
        let is_first = self.reporter().is_none() && {
            write_report();
            self.0.compare_exchange(0, rank as u32 + 1, Ordering::AcqRel, Ordering::Acquire).is_ok()
        };
        fence(Ordering::Release);
        is_first
    }

    #[inline(always)]
    pub fn reporter(&self) -> Option<usize> {
        (self.0.load(Ordering::Acquire) as usize).checked_sub(1)
    }

    /// Like [`reporter`](Self::reporter), but `None` also proves that no earlier read saw memory that
    /// its owner reused after a call of [`raise`](Self::raise).
    #[inline(always)]
    pub fn reporter_after_reads(&self) -> Option<usize> {
        fence(Ordering::Acquire);
        self.reporter()
    }
}

const REPORT_WORDS: usize = 128;

/// One rank's error: a byte for the kind, then text up to a NUL.
///
/// Each rank has its own and fills it before it raises the poison, so a rank that dies or stops
/// half-way leaves nothing half-written for others to read.
#[repr(C)]
pub(crate) struct Report([AtomicU64; REPORT_WORDS]);

#[cfg(loom)]
impl Default for Report {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Report {
    pub fn write(&self, error: &Error) {
        let mut words = [0u64; REPORT_WORDS];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let text = &error.message().as_bytes()[..error.message().floor_char_boundary(bytes.len() - 1)];
        bytes[0] = error.kind() as u8;
        bytes[1..=text.len()].copy_from_slice(text);
        for (word, value) in self.0.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
    }

    pub fn read(&self) -> Error {
        let bytes: Vec<u8> =
            self.0.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
        let text = bytes[1..].split(|&byte| byte == 0).next().unwrap_or_default();
        Error::new(ErrorKind::from_code(bytes[0]), String::from_utf8_lossy(text))
    }
}
