//! An application's stream, and the launches in it.

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};
use std::{env, ptr};

use oxccl_backend::gpu::{GraphPoint, KernelQueue, Launch, QueueState};
use oxccl_backend::{Marker, Result, error};

use crate::Device;
use crate::call::{Context, Handle, check, number_of, open};
use crate::chip::new_stream;
use crate::driver::THREADS;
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
    handle: Handle<sys::CUstream_st>,
    context: Context,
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
        let context = device.chip.primary()?;
        let handle = context.enter().and_then(|_entered| new_stream())?;
        Ok(Self { handle, context, device: device.listed(), owner: Some(Arc::new(Owner(handle))) })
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

    fn record_event(&self) -> Result<Event> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and its context is current.
        unsafe {
            let event = Event(get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?);
            call!(cuEventRecord(event.0, self.handle.0)).map(|()| event)
        }
    }

    fn wait_for_event(&self, event: &Event) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream and the event are alive, and the stream's context is current.
        unsafe { call!(cuStreamWaitEvent(self.handle.0, event.0, 0)) }
    }

    /// No two captures in a process have the same.
    fn capture_id(&self) -> Result<u64> {
        let _entered = self.context.enter()?;
        let (mut status, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let none = ptr::null_mut();
        // SAFETY: the stream is alive, its context is current, and the other outputs are optional.
        let result = unsafe { (open()?.capture_info)(self.handle.0, &mut status, &mut id, none, none, none) };
        check(result, "cuStreamGetCaptureInfo").map(|()| id)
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
        marker.downcast_ref().map_or(Ok(false), |event| self.wait_for_event(event).map(|()| true))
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

    fn mark_recording(&self) -> Result<Option<GraphPoint>> {
        Ok(Some(Box::new(Captured { capture: self.capture_id()?, event: self.record_event()? })))
    }

    fn follow_recording(&self, point: &GraphPoint) -> Result<()> {
        match point.downcast_ref() {
            Some(Captured { capture, event }) if *capture == self.capture_id()? => self.wait_for_event(event),
            _ => Ok(()),
        }
    }

    fn finish(&self) -> Result<()> {
        Self::finish(self)
    }
}

/// A point in a capture. To wait for it adds an edge to the graph, and no node.
struct Captured {
    capture: u64,
    event: Event,
}

struct Event(sys::CUevent);

// SAFETY: any thread may use an event.
unsafe impl Send for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it for those who wait.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
