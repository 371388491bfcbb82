//! Objects that C holds by handle.
//!
//! A handle is a number, never an address: a tag, a generation and an index. So any value can be
//! checked, and a stale one is told from its slot's next owner. There is no lock, for a fork to copy
//! while it is held or for ranks that are threads to share.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use oxccl::Result;
use oxccl::backend::error;

/// To C, a pointer to something opaque.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);
}

const INDEX_BITS: u32 = 16;

// A slot's state is its generation in the high half, these flags, and a count of references.
const GENERATION_SHIFT: u32 = 32;
const OPEN: u64 = 1 << 31;
const OCCUPIED: u64 = 1 << 30;
const REFERENCES: u64 = OCCUPIED - 1;

/// What can be kept in a [`Table`].
pub trait Object: Send + Sync + 'static {
    /// For messages.
    const NAME: &str;
    /// The bits that mark its handles. Generations count up to the lowest of them.
    const TAG: u64;
}

struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is written only by the thread that has claimed the slot, read only through
// references, and dropped by whoever gives up the last of them.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// Room for `N` objects. As a static, it costs memory only for the slots that have been used.
pub struct Table<T, const N: usize = { 1 << INDEX_BITS }> {
    slots: [Slot<T>; N],
    ever_used: AtomicUsize,
}

impl<T: Object, const N: usize> Table<T, N> {
    #[expect(clippy::new_without_default, reason = "it is too large to be anything but a static")]
    pub const fn new() -> Self {
        assert!(N <= 1 << INDEX_BITS && T::TAG.trailing_zeros() <= INDEX_BITS + u32::BITS);
        let slots =
            [const { Slot { state: AtomicU64::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) } }; N];
        Self { slots, ever_used: AtomicUsize::new(0) }
    }

    pub fn insert(&self, value: T) -> Result<Handle> {
        let generations = 1 << (T::TAG.trailing_zeros() - INDEX_BITS);
        let claim = |state| (state & OCCUPIED == 0).then_some(state | OCCUPIED);
        for (index, slot) in self.slots.iter().enumerate() {
            let Ok(vacant) = slot.state.try_update(Acquire, Relaxed, claim) else { continue };
            let generation = ((vacant >> GENERATION_SHIFT) + 1) % generations;
            // SAFETY: this thread has claimed the slot, which is not open yet.
            unsafe { (*slot.value.get()).write(value) };
            self.ever_used.fetch_max(index + 1, Relaxed);
            slot.state.store(generation << GENERATION_SHIFT | OPEN | OCCUPIED, Release);
            return Ok(Self::handle(generation, index));
        }
        Err(error!(InvalidUsage, "a process is limited to {N} live {}s", T::NAME))
    }

    /// Inserts all of them, or none.
    pub fn insert_all(&'static self, values: impl Iterator<Item = T>) -> Result<Vec<Handle>> {
        let mut handles = Vec::new();
        for value in values {
            let undo =
                |_: &_| handles.iter().flat_map(|&made| self.get(made)).for_each(|made| _ = made.close());
            let handle = self.insert(value).inspect_err(undo)?;
            handles.push(handle);
        }
        Ok(handles)
    }

    #[inline]
    pub fn get(&'static self, handle: Handle) -> Result<Ref<T>> {
        self.try_get(handle).ok_or_else(|| invalid(T::NAME, handle))
    }

    #[inline]
    pub fn try_get(&'static self, handle: Handle) -> Option<Ref<T>> {
        let slot = self.slots.get(handle.0 as usize % (1 << INDEX_BITS))?;
        let generation = (handle.0 ^ T::TAG) >> INDEX_BITS;
        let enter = |state| (state >> GENERATION_SHIFT == generation && state & OPEN != 0).then(|| state + 1);
        slot.state.try_update(Acquire, Relaxed, enter).ok()?;
        Some(Ref { slot, handle })
    }

    /// Every object whose handle is valid.
    pub fn iter(&'static self) -> impl Iterator<Item = Ref<T>> {
        (0..self.ever_used.load(Relaxed)).filter_map(|index| {
            self.try_get(Self::handle(self.slots[index].state.load(Relaxed) >> GENERATION_SHIFT, index))
        })
    }

    fn handle(generation: u64, index: usize) -> Handle {
        Handle(T::TAG | generation << INDEX_BITS | index as u64)
    }
}

#[cold]
fn invalid(name: &str, handle: Handle) -> oxccl::Error {
    match handle {
        Handle::NULL => error!(InvalidArgument, "the {name} is null"),
        Handle(bits) => error!(InvalidArgument, "{bits:#x} is not a live {name}"),
    }
}

/// Keeps an object alive, even if another thread closes its handle.
pub struct Ref<T: Object> {
    slot: &'static Slot<T>,
    handle: Handle,
}

impl<T: Object> Ref<T> {
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Makes the handle invalid. The object goes with its last reference.
    pub fn close(&self) -> Result<()> {
        match self.slot.state.fetch_and(!OPEN, Relaxed) & OPEN {
            0 => Err(invalid(T::NAME, self.handle)),
            _ => Ok(()),
        }
    }

    /// Whether the handle is closed, and nobody else has the object.
    pub fn is_last(&self) -> bool {
        self.slot.state.load(Acquire) & (OPEN | REFERENCES) == 1
    }

    #[cold]
    fn vacate(&mut self) {
        // SAFETY: the slot is closed, and this was its last reference.
        let value = unsafe { (*self.slot.value.get()).assume_init_read() };
        self.slot.state.fetch_and(!OCCUPIED, Release);
        drop(value);
    }
}

impl<T: Object> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the slot was open when the first reference was taken, and stays filled until the last goes.
        unsafe { (*self.slot.value.get()).assume_init_ref() }
    }
}

impl<T: Object> Drop for Ref<T> {
    #[inline]
    fn drop(&mut self) {
        if self.slot.state.fetch_sub(1, AcqRel) & (OPEN | REFERENCES) == 1 {
            self.vacate();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::thread;

    use super::*;

    impl Object for Arc<()> {
        const NAME: &str = "token";
        const TAG: u64 = 1 << 30;
    }

    #[test]
    fn a_full_table_refuses_until_the_last_reference_has_gone() {
        static TABLE: Table<Arc<()>, 1> = Table::new();
        let first = TABLE.insert(Arc::default()).unwrap();
        let held = TABLE.get(first).unwrap();
        held.close().unwrap();
        assert!(held.close().is_err());
        let full = TABLE.insert(Arc::default()).err().unwrap();
        assert_eq!(full.message(), "a process is limited to 1 live tokens");
        drop(held);
        let second = TABLE.insert(Arc::default()).unwrap();
        assert!(TABLE.get(first).is_err() && TABLE.get(second).is_ok());
    }

    #[test]
    fn racing_threads_drop_each_object_once_while_generations_wrap() {
        static TABLE: Table<Arc<()>, 16> = Table::new();
        let token = Arc::new(());
        let churn = || {
            for _ in 0..50_000 {
                assert_eq!(TABLE.insert(Arc::clone(&token)).unwrap().0 >> 30, 1);
                TABLE.iter().for_each(|object| _ = object.close());
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(churn)));
        assert_eq!(Arc::strong_count(&token), 1);
    }
}
