//! The types that a call accepts as buffers.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use oxccl_backend::{DataType, Device};

use crate::{Element, SharedBuffer};

use crate::plan::call::Span;

pub(crate) use description::{Description, Extent};

/// A sealed module: other crates can use the buffer traits, but cannot implement them.
mod description {
    use super::*;

    /// How the buffers' sizes were given.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Extent {
        /// Two buffers, whose lengths give the count.
        OutOfPlace,
        /// One buffer, given as both.
        InPlace,
        /// Two addresses with no lengths, and a count of elements per block, as in the C APIs.
        Counted(usize),
    }

    #[derive(Clone, Copy)]
    pub struct Description {
        pub input: Span,
        pub output: Span,
        pub input_type: DataType,
        pub output_type: DataType,
        pub extent: Extent,
        /// The devices of the input and of the output.
        pub devices: [Option<NonNull<dyn Device>>; 2],
    }
}

impl Description {
    #[inline]
    fn new(
        input: (Span, DataType),
        output: (Span, DataType),
        extent: Extent,
        devices: [Option<&Arc<dyn Device>>; 2],
    ) -> Self {
        let borrow = |device: Option<&Arc<dyn Device>>| device.map(|device| NonNull::from(&**device));
        Self {
            input: input.0,
            input_type: input.1,
            output: output.0,
            output_type: output.1,
            extent,
            devices: [borrow(devices[0]), borrow(devices[1])],
        }
    }
}

/// Memory that a call can read: a slice, array, `Vec`, `Box<[T]>`, `Arc<[T]>`, [`SharedBuffer`],
/// [`DeviceBuffer`](crate::DeviceBuffer) or [`Untyped`], or a reference to one.
pub trait Buffer {
    /// The element type. An input and an output must have the same one.
    type Element;

    #[doc(hidden)]
    fn span(&self) -> (Span, DataType);

    #[doc(hidden)]
    #[inline]
    fn buffer_device(&self) -> Option<&Arc<dyn Device>> {
        None
    }
}

/// Memory that a call can also write.
pub trait BufferMut: Buffer {
    #[doc(hidden)]
    fn span_mut(&mut self) -> (Span, DataType);
}

macro_rules! slice_like {
    (read: $($container:ty),+) => {$(
        impl<T: Element> Buffer for $container {
            type Element = T;
            #[inline]
            fn span(&self) -> (Span, DataType) {
                (Span::of(&self[..]), T::DATA_TYPE)
            }
        }
    )+};
    (write: $($container:ty),+) => {$(
        impl<T: Element> BufferMut for $container {
            #[inline]
            fn span_mut(&mut self) -> (Span, DataType) {
                (Span::of(ptr::from_mut(&mut self[..])), T::DATA_TYPE)
            }
        }
    )+};
}

slice_like!(read: [T], Vec<T>, Box<[T]>, Arc<[T]>, SharedBuffer<T>);
slice_like!(write: [T], Vec<T>, Box<[T]>, SharedBuffer<T>);

impl<T: Element, const N: usize> Buffer for [T; N] {
    type Element = T;
    fn span(&self) -> (Span, DataType) {
        self[..].span()
    }
}

impl<T: Element, const N: usize> BufferMut for [T; N] {
    fn span_mut(&mut self) -> (Span, DataType) {
        self[..].span_mut()
    }
}

impl<B: Buffer + ?Sized> Buffer for &B {
    type Element = B::Element;
    fn span(&self) -> (Span, DataType) {
        B::span(self)
    }
    fn buffer_device(&self) -> Option<&Arc<dyn Device>> {
        B::buffer_device(self)
    }
}

impl<B: Buffer + ?Sized> Buffer for &mut B {
    type Element = B::Element;
    fn span(&self) -> (Span, DataType) {
        B::span(self)
    }
    fn buffer_device(&self) -> Option<&Arc<dyn Device>> {
        B::buffer_device(self)
    }
}

impl<B: BufferMut + ?Sized> BufferMut for &mut B {
    fn span_mut(&mut self) -> (Span, DataType) {
        B::span_mut(self)
    }
}

/// Bytes that hold elements of a type known only at run time, at any alignment.
///
/// ```
/// use oxccl::{Communicator, DataType, Op, Untyped};
///
/// let comm = Communicator::from_env()?;
/// let mut bytes = 7i16.to_ne_bytes();
/// comm.all_reduce(Untyped(&mut bytes, DataType::I16), Op::Max)?;
/// assert_eq!(i16::from_ne_bytes(bytes), 7);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Untyped<B>(pub B, pub DataType);

impl<B: Buffer<Element = u8>> Buffer for Untyped<B> {
    type Element = DataType;
    fn span(&self) -> (Span, DataType) {
        (self.0.span().0, self.1)
    }
    fn buffer_device(&self) -> Option<&Arc<dyn Device>> {
        self.0.buffer_device()
    }
}

impl<B: BufferMut<Element = u8>> BufferMut for Untyped<B> {
    fn span_mut(&mut self) -> (Span, DataType) {
        (self.0.span_mut().0, self.1)
    }
}

/// All the memory of one call.
///
/// | | |
/// |---|---|
/// | `&mut data` | one buffer, used in place |
/// | `(&input, &mut output)` | out of place |
/// | [`Input(&data)`](Input) | on a rank that only sends |
/// | `()` | for a barrier |
/// | [`RawBuffers`] | addresses from elsewhere, on the host or a device |
///
/// [`Operation`](crate::Operation) says what each must hold. Owned buffers work as references do.
pub trait Buffers {
    #[doc(hidden)]
    fn describe(&mut self) -> Description;
}

impl<B: BufferMut> Buffers for B {
    #[inline]
    fn describe(&mut self) -> Description {
        let both = self.span_mut();
        Description::new(both, both, Extent::InPlace, [None, self.buffer_device()])
    }
}

impl<I: Buffer, O: BufferMut<Element = I::Element>> Buffers for (I, O) {
    #[inline]
    fn describe(&mut self) -> Description {
        Description::new(
            self.0.span(),
            self.1.span_mut(),
            Extent::OutOfPlace,
            [self.0.buffer_device(), self.1.buffer_device()],
        )
    }
}

impl Buffers for () {
    #[inline]
    fn describe(&mut self) -> Description {
        Input::<[u8; 0]>([]).describe()
    }
}

/// An input with no output.
#[derive(Clone, Copy, Debug)]
pub struct Input<B>(pub B);

impl<B: Buffer> Buffers for Input<B> {
    #[inline]
    fn describe(&mut self) -> Description {
        let input = self.0.span();
        Description::new(input, (Span::EMPTY, input.1), Extent::OutOfPlace, [self.0.buffer_device(), None])
    }
}

/// Buffers given by address, as a C caller or a framework has them.
#[derive(Clone)]
pub struct RawBuffers {
    input: Span,
    output: Span,
    extent: Extent,
    data_type: DataType,
    device: Option<Arc<dyn Device>>,
}

// SAFETY: the constructors require the memory to be valid on any thread.
unsafe impl Send for RawBuffers {}

impl RawBuffers {
    /// Buffers whose blocks have `count` elements. Where the operation gives this rank counts, `count`
    /// is ignored. The call is in place if this rank's own block has the same address in both.
    ///
    /// # Safety
    /// Each address that the operation uses on this rank is either null, which is an error, or valid on any
    /// thread for as many elements as the operation needs, until the call has finished. Until then nothing
    /// else writes the input or accesses the output.
    #[inline]
    pub unsafe fn new(input: *const u8, output: *mut u8, count: usize, data_type: DataType) -> Self {
        let (input, output) =
            (Span { address: input.cast_mut(), bytes: 0 }, Span { address: output, bytes: 0 });
        Self { input, output, extent: Extent::Counted(count), data_type, device: None }
    }

    /// Buffers whose lengths give the count, and are checked. One that this rank does not use may be empty.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for the whole of both.
    pub unsafe fn sized(input: *const [u8], output: *mut [u8], data_type: DataType) -> Self {
        let (input, output) = (Span::of(input), Span::of(output));
        Self { input, output, extent: Extent::OutOfPlace, data_type, device: None }
    }

    /// A single buffer, whose length gives the count.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for the whole of it.
    pub unsafe fn in_place(buffer: *mut [u8], data_type: DataType) -> Self {
        let both = Span::of(buffer);
        Self { input: both, output: both, extent: Extent::InPlace, data_type, device: None }
    }

    /// Accesses the buffers only through `device`, so that they can be device memory.
    pub fn on(self, device: Arc<dyn Device>) -> Self {
        Self { device: Some(device), ..self }
    }
}

impl Buffers for RawBuffers {
    #[inline]
    fn describe(&mut self) -> Description {
        let side = |span| (span, self.data_type);
        Description::new(side(self.input), side(self.output), self.extent, [None, self.device.as_ref()])
    }
}
