//! The words through which a stream says that it has arrived, and the host lets it go.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, slice};

use oxccl_backend::{MemoryKind, Region, Result};

use crate::call::{lock, number_of};
use crate::chip::Chip;
use crate::desk::{has_reached, publish};
use crate::memory::allocate_for_good;
use crate::sys::{CUstream, CUstreamBatchMemOpParams as Operation, CUstreamBatchMemOpType as OperationType};

const FLAGS_A_BATCH: usize = 512;

/// The kernels' `Gate`. Each word is the generation that last did so.
#[repr(C, align(128))]
struct Flags {
    arrived: AtomicU32,
    spacer: [u32; 15],
    released: AtomicU32,
    /// A worker that waits for its first command has been given one, or released.
    started: AtomicU32,
}

/// What a stream waits for once it has arrived.
#[derive(Clone, Copy)]
pub enum Until {
    Nothing,
    Started,
    Released,
}

/// Starts the worker at a gate. It is used only while the gate is closed.
#[derive(Clone, Copy)]
pub struct Starter(&'static Flags, u32);

impl PartialEq for Starter {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Starter {
    pub fn start(self) {
        publish(&self.0.started, self.1);
    }
}

/// The gates of one GPU.
#[derive(Default)]
pub struct Gates(Mutex<Books>);

#[derive(Default)]
struct Books {
    closed: usize,
    /// Flags that have been released, oldest first. They serve again once their stream has arrived. If it has
    /// not passed them by then, it passes at any later generation.
    spare: VecDeque<&'static Flags>,
    leftovers: Vec<Region>,
}

impl Books {
    /// No gate can close meanwhile, so none of the work that this waits for is a call of ours.
    fn tidy(&mut self) {
        if self.closed == 0 {
            self.leftovers.clear();
        }
    }
}

impl Gates {
    /// For memory whose release waits for all the work in the primary context. It is released now, or else
    /// before a later gate closes.
    pub fn drop_when_all_are_open(&self, region: Region) {
        let mut books = lock(&self.0);
        books.leftovers.push(region);
        books.tidy();
    }

    /// Releases what it can of that memory, and says whether any is left.
    pub fn tidy(&self) -> bool {
        let mut books = lock(&self.0);
        books.tidy();
        !books.leftovers.is_empty()
    }
}

/// It opens when it is dropped.
pub struct Gate {
    flags: &'static Flags,
    pub generation: u32,
    pub chip: &'static Chip,
}

impl Gate {
    pub fn close(chip: &'static Chip) -> Result<Self> {
        let mut books = lock(&chip.gates.0);
        books.tidy();
        let Books { closed, spare, .. } = &mut *books;
        loop {
            let is_free =
                |flags: &&Flags| has_reached(&flags.arrived, flags.released.load(Ordering::Relaxed));
            if let Some(flags) = spare.iter().position(is_free).and_then(|index| spare.remove(index)) {
                let generation = flags.released.load(Ordering::Relaxed).wrapping_add(1);
                *closed += 1;
                return Ok(Self { flags, generation, chip });
            }
            let batch = allocate_for_good(chip, MemoryKind::Host, FLAGS_A_BATCH * size_of::<Flags>())?;
            // SAFETY: the memory is zeroed, aligned and never freed.
            spare.extend(unsafe { slice::from_raw_parts(batch.cast::<Flags>(), FLAGS_A_BATCH) });
        }
    }

    pub fn address(&self) -> u64 {
        number_of(self.flags)
    }

    pub fn has_arrived(&self) -> bool {
        has_reached(&self.flags.arrived, self.generation)
    }

    pub fn starter(&self) -> Starter {
        Starter(self.flags, self.generation)
    }

    /// Opens a gate at which a stream may or may not arrive, and whose flags so cannot serve again.
    pub fn retire(self) {
        ManuallyDrop::new(self).open(false);
    }

    fn open(&self, serves_again: bool) {
        publish(&self.flags.released, self.generation);
        self.starter().start();
        let mut books = lock(&self.chip.gates.0);
        books.closed -= 1;
        books.spare.extend(serves_again.then_some(self.flags));
    }

    /// Has `stream` say when it arrives, and then wait. The GPU needs no kernel for that, and so
    /// does not turn to this process.
    ///
    /// # Safety
    /// The stream is alive, and its context is current.
    pub unsafe fn put_in(&self, stream: CUstream, until: Until) -> Result<()> {
        // SAFETY: zeros are the default flags, and the two kinds of operation are laid out alike.
        unsafe {
            let operation = |kind, word: &AtomicU32| {
                let mut operation: Operation = mem::zeroed();
                (operation.waitValue.operation, operation.waitValue.address) = (kind, number_of(word));
                operation.waitValue.__bindgen_anon_1.value = self.generation;
                operation
            };
            let (count, awaited) = match until {
                Until::Nothing => (1, &self.flags.released),
                Until::Started => (2, &self.flags.started),
                Until::Released => (2, &self.flags.released),
            };
            let mut operations = [
                operation(OperationType::CU_STREAM_MEM_OP_WRITE_VALUE_32, &self.flags.arrived),
                operation(OperationType::CU_STREAM_MEM_OP_WAIT_VALUE_32, awaited),
            ];
            call!(cuStreamBatchMemOp_v2(stream, count, operations.as_mut_ptr(), 0))
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open(true);
    }
}
