//! Running calls in an application's immediate list or command queue.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use oxccl_backend::gpu::{KernelQueue, Launch, QueueState};
use oxccl_backend::{Marker, Result, error};

use crate::Device;
use crate::batches::Batch;
use crate::call::{Handle, lock};
use crate::engines::{Engine, OwnSink, Sink, append_barrier};
use crate::gpu::{Gpu, Placement};
use crate::sys::*;

/// An asynchronous immediate command list or command queue of a compute engine, in which calls run as kernels.
pub struct Stream(Arc<Commands>);

impl Stream {
    /// A stream with a list or queue of its own.
    pub fn new(device: &Device) -> Result<Self> {
        Commands::open(Arc::clone(&device.gpu), device.gpu.context.engines.compute[0]).map(Self)
    }

    /// A stream over the application's immediate `ze_command_list_handle_t`, in order or not.
    ///
    /// # Safety
    /// The list is of the device's context and device, runs kernels, and outlives the result. No other thread uses it
    /// while a call is being enqueued.
    pub unsafe fn adopt_list(device: &Device, list: *mut c_void) -> Result<Self> {
        let list: ze_command_list_handle_t = list.cast();
        if list.is_null() {
            return Err(error!(InvalidArgument, "the Level Zero command list is null"));
        }
        // SAFETY: the caller's promise.
        refuse_synchronous(unsafe { get!(zeCommandListImmediateGetMode(list)) })?;
        Commands::over(Arc::clone(&device.gpu), Sink::Immediate(Handle::new(list)), None).map(Self)
    }

    /// A stream over the application's `ze_command_queue_handle_t`, which was made with `ordinal`.
    ///
    /// # Safety
    /// The queue is of the device's context and device, and outlives the result.
    pub unsafe fn adopt_queue(device: &Device, queue: *mut c_void, ordinal: u32) -> Result<Self> {
        let queue: ze_command_queue_handle_t = queue.cast();
        if queue.is_null() {
            return Err(error!(InvalidArgument, "the Level Zero command queue is null"));
        }
        // SAFETY: the caller's promise.
        let (mode, actual) =
            unsafe { (get!(zeCommandQueueGetMode(queue)), get!(zeCommandQueueGetOrdinal(queue))) };
        refuse_synchronous(mode)?;
        if let Ok(actual) = actual
            && actual != ordinal
        {
            return Err(error!(InvalidArgument, "the command queue has the ordinal {actual}, not {ordinal}"));
        }
        if device.gpu.context.engines.compute.iter().all(|engine| engine.ordinal != ordinal) {
            return Err(error!(
                InvalidArgument,
                "the queue group with the ordinal {ordinal} cannot run kernels"
            ));
        }
        Commands::over(Arc::clone(&device.gpu), Sink::Queue { queue: Handle::new(queue), ordinal }, None)
            .map(Self)
    }
}

/// Only newer drivers tell the mode.
fn refuse_synchronous(mode: Result<ze_command_queue_mode_t>) -> Result<()> {
    if mode == Ok(ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS) {
        return Err(error!(
            InvalidArgument,
            "a synchronous list or queue cannot wait for a call: make it with ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS"
        ));
    }
    Ok(())
}

/// The end of the work in a stream, and the number of its context.
struct Recorded(Arc<Batch>, u64);

// SAFETY: `wait_for` appends a barrier that waits for the marker's event.
unsafe impl oxccl_backend::Stream for Stream {
    fn device(&self) -> Arc<dyn oxccl_backend::Device> {
        Arc::clone(&self.0.device)
    }

    fn kernels(&self) -> Option<&dyn KernelQueue> {
        Some(&*self.0)
    }

    /// A graph would keep the event, which is used again.
    fn record(&self) -> Result<Option<Marker>> {
        if self.0.is_recording() {
            return Ok(None);
        }
        Ok(Some(Box::new(Recorded(self.0.end()?, self.0.gpu.context.number))))
    }

    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        let gpu = &self.0.gpu;
        match marker.downcast_ref() {
            Some(Recorded(batch, context)) if *context == gpu.context.number && !self.0.is_recording() => {
                let (sink, awaited) = (lock(&self.0.sink), Some(Arc::clone(batch)));
                // SAFETY: the sink's maker has vouched for it, and it is locked.
                unsafe { gpu.batches().submit(&gpu.context, *sink, awaited, &mut |_| Ok(())) }.map(|_| true)
            }
            _ => Ok(false),
        }
    }
}

/// The list or queue of a stream.
pub struct Commands {
    /// Two threads must not append to one list at once.
    sink: Mutex<Sink>,
    own: Option<(Placement, OwnSink)>,
    gpu: Arc<Gpu>,
    device: Arc<dyn oxccl_backend::Device>,
    this: Weak<Self>,
}

impl Commands {
    pub fn open(gpu: Arc<Gpu>, engine: Engine) -> Result<Arc<Self>> {
        let placement = (engine, ZE_COMMAND_QUEUE_PRIORITY_NORMAL);
        let own = gpu.take_sink(placement)?;
        Self::over(gpu, own.sink(), Some((placement, own)))
    }

    fn over(gpu: Arc<Gpu>, sink: Sink, own: Option<(Placement, OwnSink)>) -> Result<Arc<Self>> {
        let (sink, device) = (Mutex::new(sink), gpu.clone());
        let made = Arc::new_cyclic(|this| Self { sink, own, gpu, device, this: this.clone() });
        made.gpu.kernels()?;
        Ok(made)
    }

    fn end(&self) -> Result<Arc<Batch>> {
        // SAFETY: the sink's maker has vouched for it, and it is locked.
        unsafe { self.gpu.end_of(*lock(&self.sink)) }
    }

    /// Level Zero has had graphs of its own since 1.17.
    fn is_recording(&self) -> bool {
        let Sink::Immediate(list) = *lock(&self.sink) else { return false };
        // SAFETY: the list exists.
        unsafe { status!(zeCommandListIsGraphCaptureEnabledExt(list.raw())) == ZE_RESULT_QUERY_TRUE }
    }
}

// SAFETY: a kernel lies between two barriers, since the list may keep no order of its own.
unsafe impl KernelQueue for Commands {
    fn device(&self) -> &Arc<dyn oxccl_backend::Device> {
        &self.device
    }

    fn retain(&self) -> Arc<dyn KernelQueue> {
        self.this.upgrade().expect("the caller has a reference")
    }

    fn state(&self) -> Result<QueueState> {
        let id = match *lock(&self.sink) {
            Sink::Immediate(list) => list.raw().addr(),
            Sink::Queue { queue, .. } => queue.raw().addr(),
        };
        Ok(QueueState { id: id as u64, is_recording: self.is_recording(), is_shared: true })
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let (kernels, sink) = (self.gpu.kernels()?, lock(&self.sink));
        // SAFETY: the sink's maker has vouched for it, it is locked, and the caller vouches for the launch.
        unsafe {
            let mut append =
                |list| append_barrier(list, ptr::null_mut()).and_then(|()| kernels.append(list, launch));
            match *sink {
                Sink::Immediate(list) => {
                    append(list.raw()).and_then(|()| append_barrier(list.raw(), ptr::null_mut()))
                }
                Sink::Queue { .. } => {
                    self.gpu.batches().submit(&self.gpu.context, *sink, None, &mut append).map(drop)
                }
            }
        }
    }

    unsafe fn wait_for_zero(&self, _: *const u32) -> Result<()> {
        Err(error!(Internal, "a Level Zero queue waits only in kernels"))
    }

    fn finish(&self) -> Result<()> {
        self.end()?.wait()
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let Some((placement, own)) = self.own.take() else { return };
        if self.gpu.context.is_in_its_process() {
            // It fails only if the device has, and then nothing runs.
            _ = self.end();
        }
        self.gpu.return_sink(placement, own);
    }
}
