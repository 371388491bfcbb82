//! Windows that safe code can put into.

use std::fmt;
use std::marker::PhantomData;

use oxccl_backend::{Result, error};
use oxccl_os::process::lock;

use crate::plan::call::Span;
use crate::{Communicator, Element, Window};

/// Elements on each rank, which any rank can write and read with no call of their owner.
///
/// Its memory may change at any time, so there are no references to it: a rank reads its own part with
/// [`Communicator::get`] too. A get that races with a put gives some mixture of the old bytes and the new.
///
/// Drop it only once the ranks on other hosts are done with it: a later put or
/// get of theirs ends the communicator.
pub struct OneSidedWindow<T> {
    window: Window,
    element: PhantomData<T>,
}

impl Communicator {
    /// Allocates `len` zeroed elements of host memory for one-sided calls. This is a collective, and ranks may give
    /// different lengths.
    ///
    /// ```
    /// let comm = oxccl::Communicator::from_env()?;
    /// let (rank, size) = (comm.rank(), comm.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let window = comm.allocate_window::<u64>(1)?;
    ///
    /// comm.put(&[rank as u64], next, &window, 0)?;
    /// comm.signal(next, 0)?;
    /// comm.wait_signal(previous, 0, 1)?;
    /// let mut received = [0];
    /// comm.get(&mut received, rank, &window, 0)?;
    /// assert_eq!(received, [previous as u64]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn allocate_window<T: Element>(&self, len: usize) -> Result<OneSidedWindow<T>> {
        self.driver()?;
        let _one_at_a_time = lock(&self.one_sided().setting_up);
        let window = self.expose_new(len.saturating_mul(size_of::<T>()))?;
        self.set_up_signals()?;
        Ok(OneSidedWindow { window, element: PhantomData })
    }

    /// Writes `data` into the part of `peer`, from element `start` on. It is there once the peer has waited for a later
    /// [signal](Self::signal), or after [`flush_puts`](Self::flush_puts).
    pub fn put<T: Element>(
        &self,
        data: &[T],
        peer: usize,
        window: &OneSidedWindow<T>,
        start: usize,
    ) -> Result<()> {
        // SAFETY: a put only reads the slice.
        unsafe { self.transfer_raw(true, std::ptr::from_ref(data).cast_mut(), peer, window, start) }
    }

    /// Fills `data` from the part of `peer`, from element `start` on.
    pub fn get<T: Element>(
        &self,
        data: &mut [T],
        peer: usize,
        window: &OneSidedWindow<T>,
        start: usize,
    ) -> Result<()> {
        // SAFETY: any bytes are valid elements.
        unsafe { self.transfer_raw(false, data, peer, window, start) }
    }

    /// A put or a get of memory that must not be borrowed, such as the window's own.
    ///
    /// # Safety
    /// `data` can be read for a put, and written for a get.
    #[doc(hidden)]
    pub unsafe fn transfer_raw<T: Element>(
        &self,
        is_put: bool,
        data: *mut [T],
        peer: usize,
        window: &OneSidedWindow<T>,
        start: usize,
    ) -> Result<()> {
        let step =
            self.transfer_step(is_put, &window.window, (peer, offset_of::<T>(start)?), Span::of(data))?;
        // SAFETY: all ranks have agreed that their parts are of this kind, which are never borrowed, and last for as
        // long as they are mapped.
        unsafe { self.run_step(&step, None, &|| ()) }
    }
}

impl<T: Element> OneSidedWindow<T> {
    /// How many elements `rank` has, if there is such a rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        self.window.sizes.get(rank).map(|bytes| bytes / size_of::<T>())
    }

    /// This rank's part. Accesses through it are the caller's to synchronise with peers' puts and gets.
    pub fn as_raw(&self) -> *mut T {
        self.window.address.cast()
    }
}

fn offset_of<T>(start: usize) -> Result<usize> {
    start
        .checked_mul(size_of::<T>())
        .ok_or_else(|| error!(InvalidArgument, "element {start} is outside the window"))
}

impl<T> fmt::Debug for OneSidedWindow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OneSided{:?}", self.window)
    }
}
