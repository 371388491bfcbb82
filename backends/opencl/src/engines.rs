//! The library's own queues and kernels on a device.

use std::ffi::CString;
use std::ptr;

use crate::scheduler::{Argument, Command, Engine, Engines, Event, Launch, Module};
use opencl_sys::cl_event;
use oxccl_backend::{Result, error};

use crate::api::{self, release_event};
use crate::handle::{Handle, StatusExt, is_complete, text_of, value_of};
use crate::memory::Memory;
use crate::properties::Properties;
use crate::usm::Usm;

pub struct Queues {
    /// One for each engine. Drivers choose a copy engine or a compute engine by the command.
    queues: [Handle; Engine::ALL.len()],
    kernels: Vec<Handle>,
    max_group_size: usize,
    usm: Option<Usm>,
}

fn build(memory: &Memory, properties: &Properties, module: &Module) -> Result<Handle> {
    let division =
        if properties.arithmetic.f32_division { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
    let options = if properties.takes_spirv { "" } else { module.options };
    // Some drivers print how many warnings there were.
    let options = CString::new(format!("-w {options} {division}")).unwrap_or_default();
    // SAFETY: the context and its device are alive, and the new reference is ours.
    unsafe {
        let program = if properties.takes_spirv {
            api::create_program_with_il(memory.context(), &(module.spirv)()).context("clCreateProgramWithIL")
        } else {
            api::create_program_with_source(memory.context(), &(module.source)())
                .context("clCreateProgramWithSource")
        };
        let program = Handle::new(program?, api::release_program);
        api::build_program(program.raw(), memory.device(), &options).context("clBuildProgram").map_err(
            |cause| {
                let log = text_of(api::build_log(program.raw(), memory.device()));
                error!(Device, "cannot build the kernels for {}: {cause}: {log}", properties.name)
            },
        )?;
        Ok(program)
    }
}

fn raw(event: Event) -> cl_event {
    ptr::with_exposed_provenance_mut(event.0)
}

impl Queues {
    pub fn new(memory: &Memory, properties: &Properties, modules: &[Module]) -> Result<Self> {
        let (mut kernels, mut max_group_size) = (Vec::new(), usize::MAX);
        for module in modules {
            let program = build(memory, properties, module)?;
            for name in module.kernels {
                // SAFETY: the new reference is ours. It keeps the program alive.
                let most = unsafe {
                    let kernel = api::create_kernel(program.raw(), name).context("clCreateKernel")?;
                    kernels.push(Handle::new(kernel, api::release_kernel));
                    api::work_group_size(kernel, memory.device())
                };
                max_group_size = value_of::<usize>(most).clamp(1, max_group_size);
            }
        }
        let queues = [memory.new_queue()?, memory.new_queue()?, memory.new_queue()?];
        Ok(Self { queues, kernels, max_group_size, usm: properties.usm })
    }

    fn set_arguments(&mut self, launch: &Launch<'_>) -> Result<()> {
        let kernel = self.kernels[launch.kernel].raw();
        for (index, argument) in (0..).zip(launch.arguments) {
            // SAFETY: the kernel is ours alone, and the driver copies a value at once.
            unsafe {
                match (*argument, &self.usm) {
                    (Argument::Pointer(address), Some(usm)) => usm.set_argument(kernel, index, address),
                    (Argument::Pointer(address), None) => api::set_svm_argument(kernel, index, address),
                    (Argument::Value(bytes), _) => api::set_argument(kernel, index, bytes),
                }
            }
            .context("setting a kernel's argument")?;
        }
        Ok(())
    }
}

// SAFETY: each queue runs in order, and an event is its command's own.
unsafe impl Engines for Queues {
    fn max_group_size(&self) -> usize {
        self.max_group_size
    }

    unsafe fn submit(&mut self, engine: Engine, command: Command<'_>, after: &[Event]) -> Result<Event> {
        let queue = self.queues[engine as usize].raw();
        let mut events = [ptr::null_mut(); Engine::ALL.len()];
        events.iter_mut().zip(after).for_each(|(slot, &event)| *slot = raw(event));
        let after = &events[..after.len()];
        // SAFETY: the caller vouches for the memory, and the events have not been released.
        let event = unsafe {
            match (command, self.usm) {
                (Command::Copy { source, destination, bytes }, Some(usm)) => {
                    usm.copy(queue, (source, destination), bytes, after).context("clEnqueueMemcpyINTEL")
                }
                (Command::Copy { source, destination, bytes }, None) => {
                    api::enqueue_svm_copy(queue, (source, destination), bytes, after)
                        .context("clEnqueueSVMMemcpy")
                }
                (Command::Launch(launch), _) => {
                    self.set_arguments(&launch)?;
                    let sizes = (launch.groups * launch.group_size, launch.group_size);
                    api::enqueue_kernel(queue, self.kernels[launch.kernel].raw(), sizes, after)
                        .context("clEnqueueNDRangeKernel")
                }
            }
        };
        let event = Event(event?.expose_provenance());
        // SAFETY: nobody else has the event, and OpenCL keeps it for as long as its command needs it.
        unsafe { api::flush(queue).context("clFlush").inspect_err(|_| self.release(event)) }?;
        Ok(event)
    }

    unsafe fn has_finished(&mut self, event: Event) -> Result<bool> {
        // SAFETY: the event has not been released.
        unsafe { is_complete(raw(event), "a copy or a kernel on an OpenCL device") }
    }

    unsafe fn release(&mut self, event: Event) {
        // SAFETY: the reference came from `submit`.
        _ = unsafe { release_event(raw(event)) };
    }

    fn drain(&mut self) {
        for queue in &self.queues {
            // SAFETY: the queue is ours.
            _ = unsafe { api::finish(queue.raw()) };
        }
    }
}
