//! An application's stream, and the launches in it.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};
use std::{env, ptr};

use oxccl_backend::gpu::{KernelQueue, Launch, QueueState, ReplayOrder};
use oxccl_backend::{Marker, Result, error};

use crate::Device;
use crate::call::{Context, Handle, check, number_of, open};
use crate::chip::new_stream;
use crate::driver::THREADS;
use crate::graphs::EventOrder;
use crate::sys::{self, CUresult, CUstreamCaptureStatus};

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` name streams of the current context.
const LEGACY_STREAM: usize = 1;
const LAST_DEFAULT_STREAM: usize = 2;

/// What every GPU takes.
const MAX_ARGUMENT_WORDS: usize = 512;

/// All streams then feed one hardware queue.
pub(crate) static HAS_ONE_CONNECTION: LazyLock<bool> =
    LazyLock::new(|| env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|value| value.trim() == "1"));

/// A `CUstream`, which is the same as a `cudaStream_t`.
pub struct Stream {
    pub(crate) handle: Handle<sys::CUstream_st>,
    pub(crate) context: Context,
    device: &'static Device,
    owner: Option<Arc<Owner>>,
}

/// Destroys a stream that the library has made.
struct Owner(Handle<sys::CUstream_st>);

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it until its work has finished.
        unsafe { sys::cuStreamDestroy_v2(self.0.0) };
    }
}

impl Stream {
    /// A new stream on `device`, which does not wait for the default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Self::in_context(device.listed(), device.chip.primary()?)
    }

    pub(crate) fn in_context(device: &'static Device, context: Context) -> Result<Self> {
        let handle = context.enter().and_then(|_entered| new_stream())?;
        Ok(Self { handle, context, device, owner: Some(Arc::new(Owner(handle))) })
    }

    /// An application's stream on `device`. Null is the legacy default stream.
    ///
    /// # Safety
    /// The stream is alive whenever the result is used, and until the turns that are taken in it have been dropped.
    pub unsafe fn adopt(device: &Device, stream: *mut c_void) -> Result<Self> {
        let (primary, is_default) = (device.chip.primary()?, stream.addr() <= LAST_DEFAULT_STREAM);
        let mut context = Handle(ptr::null_mut());
        // SAFETY: the caller vouches for the stream.
        unsafe {
            match is_default {
                true => call!(cuCtxGetCurrent(&mut context.0))?,
                false => call!(cuStreamGetCtx(stream.cast(), &mut context.0))?,
            }
        }
        // SAFETY: the context is current while it is asked.
        let device_of =
            |context: Context| context.enter().and_then(|_entered| unsafe { get!(cuCtxGetDevice()) });
        if context.0 != primary.0 && (context.0.is_null() || device_of(context)? != device.chip.handle) {
            if !is_default {
                return Err(error!(InvalidArgument, "the stream is not on CUDA device {}", device.ordinal()));
            }
            context = primary;
        }
        Ok(Self { handle: Handle(stream.cast()), context, device: device.listed(), owner: None })
    }

    /// Its `CUstream`.
    pub fn raw(&self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// Waits for everything in the stream.
    pub fn finish(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and of this context.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }

    /// Whether [`finish`](Self::finish) would return at once.
    pub fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and of this context.
        match unsafe { sys::cuStreamQuery(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check(result, "cuStreamQuery").map(|()| true),
        }
    }

    pub(crate) fn record_event(&self) -> Result<Event> {
        let event = Event::new(self.context)?;
        self.record_again(&event).map(|()| event)
    }

    /// The event is of the stream's context.
    pub(crate) fn record_again(&self, event: &Event) -> Result<()> {
        let _current = self.context.make_current()?;
        // SAFETY: the stream and the event are alive, and their context is current.
        unsafe { call!(cuEventRecord(event.0, self.handle.0)) }
    }

    pub(crate) fn wait_for_event(&self, event: &Event, flags: u32) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream and the event are alive, and the stream's context is current.
        unsafe { call!(cuStreamWaitEvent(self.handle.0, event.0, flags)) }
    }
}

// SAFETY: kernels and events are put in the stream itself, which runs in order.
unsafe impl oxccl_backend::Stream for Stream {
    fn device(&self) -> Arc<dyn oxccl_backend::Device> {
        self.device.shared()
    }

    fn kernels(&self) -> Option<&dyn KernelQueue> {
        Some(self)
    }

    fn record(&self) -> Result<Option<Marker>> {
        Ok(Some(Box::new(self.record_event()?)))
    }

    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        marker.downcast_ref().map_or(Ok(false), |event| self.wait_for_event(event, 0).map(|()| true))
    }
}

// SAFETY: a stream runs in order.
unsafe impl KernelQueue for Stream {
    fn device(&self) -> &Arc<dyn oxccl_backend::Device> {
        &self.device.shared
    }

    fn retain(&self) -> Arc<dyn KernelQueue> {
        Arc::new(Self { owner: self.owner.clone(), ..*self })
    }

    fn state(&self) -> Result<QueueState> {
        let _current = self.context.make_current()?;
        let (mut status, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, u64::MAX);
        // SAFETY: the stream is alive, and its context is current.
        unsafe { call!(cuStreamIsCapturing(self.handle.0, &mut status)) }?;
        let is_recording = status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        if !is_recording {
            // SAFETY: as above.
            check(unsafe { (open()?.stream_id)(self.handle.0, &mut id) }, "cuStreamGetId")?;
        }
        let is_shared = self.handle.0.addr() <= LEGACY_STREAM || *HAS_ONE_CONNECTION;
        Ok(QueueState { id: id.wrapping_add(1), is_recording, is_shared })
    }

    unsafe fn launch(&self, &Launch { kernel, blocks, pointers, structure }: &Launch<'_>) -> Result<()> {
        let mut words = [0; MAX_ARGUMENT_WORDS];
        words.iter_mut().zip(pointers).for_each(|(word, &pointer)| *word = number_of(pointer));
        words[pointers.len()..][..structure.len()].copy_from_slice(structure);
        let mut bytes = (pointers.len() + structure.len()) * size_of::<u64>();
        // `CU_LAUNCH_PARAM_BUFFER_POINTER`, `CU_LAUNCH_PARAM_BUFFER_SIZE` and `CU_LAUNCH_PARAM_END`.
        let key = ptr::without_provenance_mut::<c_void>;
        let mut extra = [key(1), words.as_mut_ptr().cast(), key(2), (&raw mut bytes).cast(), key(0)];
        let (function, _current) =
            (self.device.chip.kernels(self.context)?[kernel as usize], self.context.make_current()?);
        let (blocks, threads, none) = (blocks as u32, THREADS as u32, ptr::null_mut());
        // SAFETY: the stream is alive, its context is current, and the caller vouches for the arguments.
        unsafe {
            call!(cuLaunchKernel(
                function.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.handle.0,
                none,
                extra.as_mut_ptr()
            ))
        }
    }

    unsafe fn wait_for_zero(&self, word: *const u32) -> Result<()> {
        let (_current, equal) =
            (self.context.make_current()?, sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32);
        // SAFETY: the stream is alive, its context is current, and the caller vouches for the word.
        unsafe { call!(cuStreamWaitValue32_v2(self.handle.0, number_of(word), 0, equal)) }
    }

    fn new_replay_order(&self) -> Result<Option<Box<dyn ReplayOrder>>> {
        Ok(Some(Box::new(EventOrder::new(self.device, self.context)?)))
    }

    fn follow(&self, order: &mut dyn ReplayOrder) -> Result<bool> {
        (order as &mut dyn Any).downcast_mut().map_or(Ok(false), |order: &mut EventOrder| order.precede(self))
    }

    fn append_to(&self, order: &mut dyn ReplayOrder) -> Result<()> {
        (order as &mut dyn Any).downcast_mut().map_or(Ok(()), |order: &mut EventOrder| order.append(self))
    }

    fn finish(&self) -> Result<()> {
        Self::finish(self)
    }
}

pub(crate) struct Event(pub sys::CUevent);

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: a context is current.
        unsafe { get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }.map(Self)
    }
}

// SAFETY: any thread may use an event.
unsafe impl Send for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it for those who wait.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
