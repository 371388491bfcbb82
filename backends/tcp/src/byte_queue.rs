//! A queue of bytes that is always one slice.

/// An empty queue gives back its memory if it has more than this.
const KEPT: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct ByteQueue {
    memory: Vec<u8>,
    start: usize,
    end: usize,
}

impl ByteQueue {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..self.end]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        if self.is_empty() {
            (self.start, self.end) = (0, 0);
            if self.memory.len() > KEPT {
                self.memory = Vec::new();
            }
        }
    }

    /// So many bytes behind the last, to be filled and then [committed](Self::commit).
    #[inline(always)]
    pub fn room(&mut self, bytes: usize) -> &mut [u8] {
        if self.memory.len() - self.end < bytes {
            self.make_room(bytes);
        }
        &mut self.memory[self.end..][..bytes]
    }

    /// Appends the front of the last [`room`](Self::room).
    #[inline]
    pub fn commit(&mut self, bytes: usize) {
        self.end += bytes;
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.commit(bytes.len());
    }

    #[cold]
    fn make_room(&mut self, room: usize) {
        // Otherwise a long queue would be moved for each few bytes.
        if self.start >= self.len() {
            self.memory.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
        }
        self.memory.resize(self.memory.len().max(self.end + room), 0);
    }
}
