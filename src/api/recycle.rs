//! Boxes whose memory each thread reuses, so that a warm request or batch does not call the allocator.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ptr::NonNull;

/// Room for a request's state with any pair of the standard buffers.
const BLOCK: Layout = Layout::new::<[u128; 16]>();

const MAX_SPARE_BLOCKS: usize = 1024;

struct SpareBlocks(Vec<NonNull<u8>>);

impl Drop for SpareBlocks {
    fn drop(&mut self) {
        // SAFETY: each was allocated with this layout, and is not in use.
        self.0.iter().for_each(|block| unsafe { alloc::dealloc(block.as_ptr(), BLOCK) });
    }
}

thread_local! {
    /// Calls from `atexit` handlers may find it gone.
    static SPARE: RefCell<SpareBlocks> = const { RefCell::new(SpareBlocks(Vec::new())) };
}

/// Owns a `T` on the heap. Unlike a `Box` it does not assert exclusive access, so the engine may hold pointers into
/// the value while this is moved.
pub(super) struct Recycled<T: ?Sized>(NonNull<T>);

// SAFETY: it owns its value as a box would.
unsafe impl<T: Send + ?Sized> Send for Recycled<T> {}

impl<T> Recycled<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        let pointer = allocate(Layout::new::<T>()).cast();
        // SAFETY: the memory is new, and suits a `T`.
        unsafe { pointer.write(value) };
        Self(pointer)
    }

    #[inline]
    pub fn into_inner(self) -> T {
        let pointer = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the value is read once, and the memory came from `allocate` with this layout.
        unsafe {
            let value = pointer.read();
            free(pointer.cast(), Layout::new::<T>());
            value
        }
    }
}

impl<T: ?Sized> Recycled<T> {
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// Turns it into a trait object.
    ///
    /// # Safety
    /// `coerce` returns its argument.
    #[inline]
    pub unsafe fn unsize<U: ?Sized>(self, coerce: impl FnOnce(NonNull<T>) -> NonNull<U>) -> Recycled<U> {
        Recycled(coerce(std::mem::ManuallyDrop::new(self).0))
    }
}

impl<T: ?Sized> Drop for Recycled<T> {
    fn drop(&mut self) {
        // SAFETY: the value is valid and is not used again, and the memory came from `allocate` with its layout.
        unsafe {
            let layout = Layout::for_value(self.0.as_ref());
            self.0.drop_in_place();
            free(self.0.cast(), layout);
        }
    }
}

/// What is allocated for a value of `layout`. It is never empty.
#[inline(always)]
fn rounded(layout: Layout) -> Layout {
    let (size, align) = (layout.size().max(BLOCK.size()), layout.align().max(BLOCK.align()));
    Layout::from_size_align(size, align).expect("it is a type's layout")
}

fn allocate(layout: Layout) -> NonNull<u8> {
    let layout = rounded(layout);
    if layout == BLOCK
        && let Ok(Some(block)) = SPARE.try_with(|spare| spare.borrow_mut().0.pop())
    {
        return block;
    }
    // SAFETY: the size is not zero.
    NonNull::new(unsafe { alloc::alloc(layout) }).unwrap_or_else(|| alloc::handle_alloc_error(layout))
}

/// # Safety
/// `block` came from [`allocate`] with `layout`, and is not used again.
unsafe fn free(block: NonNull<u8>, layout: Layout) {
    let keep = |spare: &RefCell<SpareBlocks>| {
        let SpareBlocks(blocks) = &mut *spare.borrow_mut();
        (blocks.len() < MAX_SPARE_BLOCKS).then(|| blocks.push(block)).is_some()
    };
    if !(rounded(layout) == BLOCK && SPARE.try_with(keep) == Ok(true)) {
        // SAFETY: the caller guarantees it.
        unsafe { alloc::dealloc(block.as_ptr(), rounded(layout)) };
    }
}
