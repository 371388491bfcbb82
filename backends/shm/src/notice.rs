//! A short message that one rank posts for all to read, even after that rank has died.

use crate::sync::{AtomicU64, Ordering, fence};

const WORDS: usize = 32;

/// It is double-buffered, so a writer that dies or stops half-way leaves its last notice whole.
#[repr(C)]
pub struct Notice {
    posted: AtomicU64,
    /// The first byte of each is the length.
    copies: [[AtomicU64; WORDS]; 2],
}

impl Notice {
    /// The longest notice.
    pub const MAX_BYTES: usize = 8 * WORDS - 1;

    /// Replaces the notice. Only its rank may, and only one thread at a time.
    pub fn post(&self, bytes: &[u8]) {
        let mut words = [0u64; WORDS];
        let space: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        space[0] = bytes.len() as u8;
        space[1..=bytes.len()].copy_from_slice(bytes);
        let next = self.posted.load(Ordering::Relaxed).wrapping_add(1);
        // A reader that sees any of the new words also sees that `posted` has changed, and retries.
        fence(Ordering::Release);
        for (word, value) in self.copies[next as usize % 2].iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
        self.posted.store(next, Ordering::Release);
    }

    /// The last notice, which is empty at first.
    pub fn read(&self) -> Vec<u8> {
        loop {
            let posted = self.posted.load(Ordering::Acquire);
            let words = self.copies[posted as usize % 2].each_ref().map(|word| word.load(Ordering::Relaxed));
            fence(Ordering::Acquire);
            if self.posted.load(Ordering::Relaxed) == posted {
                let space: &[u8] = bytemuck::cast_slice(&words);
                return space[1..=usize::from(space[0])].into();
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use crate::{Layout, Segment};

    #[test]
    fn a_reader_never_sees_two_notices_mixed() {
        let layout = Layout::new(1, oxccl_backend::ring::Capacity::MIN_SLOT);
        let segment = Segment::open(layout.create_file().unwrap(), layout, 0).unwrap();
        let notice = segment.notice(0);
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (0..400).for_each(|_| (0..=255).for_each(|byte| notice.post(&vec![byte; byte.into()])));
            });
            while !writer.is_finished() {
                let bytes = notice.read();
                assert!(bytes.iter().all(|&byte| usize::from(byte) == bytes.len()), "{bytes:?}");
            }
        });
        assert_eq!(notice.read(), [255; 255]);
    }
}
