//! Objects that C holds by handle.
//!
//! A handle is a number, never an address: a tag, a generation and an index. So any value can be validated,
//! and a stale handle is told from its slot's next owner. There is no lock, which a fork could copy while it
//! is held, and on which ranks that are threads would contend.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use oxccl::Result;
use oxccl::backend::error;

/// To C, a pointer to something opaque.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);

    #[inline]
    fn index(self) -> usize {
        self.0 as usize % (1 << INDEX_BITS)
    }
}

const INDEX_BITS: u32 = 16;

// A slot's state is its generation in the high half, this flag, and a count of references.
const GENERATION_SHIFT: u32 = 32;
const OPEN: u64 = 1 << 31;
const REFERENCES: u64 = OPEN - 1;

/// What can be kept in a [`Table`].
pub trait Object: Send + Sync + 'static {
    /// The kind of object, for error messages.
    const NAME: &str;
    /// The bits that mark its handles. Generations count up to the lowest of them.
    const TAG: u64;
}

struct Slot<T> {
    state: AtomicU64,
    /// While it is vacant: the rest of the [`FreeList`].
    next: AtomicU32,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is written only by the thread that has claimed the slot, read only through
// references, and dropped by whoever gives up the last of them.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// A lock-free stack of the vacant slots. The low half is the top slot's index plus one, or 0. The high half
/// counts changes, to avoid the ABA problem.
struct FreeList(AtomicU64);

impl FreeList {
    fn push(&self, index: usize, next: &AtomicU32) {
        self.0.update(Release, Relaxed, |list| {
            next.store(list as u32, Relaxed);
            Self::changed(list, index as u32 + 1)
        });
    }

    fn pop<T>(&self, slots: &[Slot<T>]) -> Option<usize> {
        let top = |list: u64| (list as u32 as usize).checked_sub(1);
        let rest = |list| Some(Self::changed(list, slots[top(list)?].next.load(Relaxed)));
        top(self.0.try_update(Acquire, Acquire, rest).ok()?)
    }

    fn changed(list: u64, top: u32) -> u64 {
        ((list >> u32::BITS) + 1) << u32::BITS | u64::from(top)
    }
}

/// Room for `N` objects. As a static, it costs memory only for the slots that have been used.
pub struct Table<T, const N: usize = { 1 << INDEX_BITS }> {
    slots: [Slot<T>; N],
    ever_used: AtomicUsize,
    free: FreeList,
}

impl<T: Object, const N: usize> Table<T, N> {
    #[expect(clippy::new_without_default, reason = "it is too large to be anything but a static")]
    pub const fn new() -> Self {
        assert!(N <= 1 << INDEX_BITS && T::TAG.trailing_zeros() <= INDEX_BITS + u32::BITS);
        let slots = [const {
            let value = UnsafeCell::new(MaybeUninit::uninit());
            Slot { state: AtomicU64::new(0), next: AtomicU32::new(0), value }
        }; N];
        Self { slots, ever_used: AtomicUsize::new(0), free: FreeList(AtomicU64::new(0)) }
    }

    pub fn insert(&self, value: T) -> Result<Handle> {
        let generations = 1 << (T::TAG.trailing_zeros() - INDEX_BITS);
        let unused =
            || self.ever_used.try_update(Relaxed, Relaxed, |used| (used < N).then_some(used + 1)).ok();
        let Some(index) = self.free.pop(&self.slots).or_else(unused) else {
            return Err(error!(InvalidUsage, "a process is limited to {N} live {}s", T::NAME));
        };
        let slot = &self.slots[index];
        let generation = ((slot.state.load(Relaxed) >> GENERATION_SHIFT) + 1) % generations;
        // SAFETY: this thread has claimed the slot, which is not open yet.
        unsafe { (*slot.value.get()).write(value) };
        slot.state.store(generation << GENERATION_SHIFT | OPEN, Release);
        Ok(Self::handle(generation, index))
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
        let slot = self.slots.get(handle.index())?;
        let generation = (handle.0 ^ T::TAG) >> INDEX_BITS;
        let enter = |state| (state >> GENERATION_SHIFT == generation && state & OPEN != 0).then(|| state + 1);
        slot.state.try_update(Acquire, Relaxed, enter).ok()?;
        Some(Ref { slot, free: &self.free, handle })
    }

    /// Every object whose handle is valid. It visits every slot that has ever been used.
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
    free: &'static FreeList,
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
        self.free.push(self.handle.index(), &self.slot.next);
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
