//! The library's own queues and kernels on a device.

use std::ffi::CString;
use std::ptr;

use crate::scheduler::{Argument, Command, Engine, Engines, Event, Launch, Module};
use opencl3::command_queue::{CL_NON_BLOCKING, enqueue_nd_range_kernel, enqueue_svm_mem_cpy, finish, flush};
use opencl3::event::release_event;
use opencl3::kernel::{
    CL_KERNEL_WORK_GROUP_SIZE, create_kernel, get_kernel_work_group_data, release_kernel, set_kernel_arg,
    set_kernel_arg_svm_pointer,
};
use opencl3::program::{
    CL_PROGRAM_BUILD_LOG, build_program, create_program_with_il, create_program_with_source,
    get_program_build_data, release_program,
};
use opencl3::types::{cl_event, cl_uint};
use oxccl_backend::{Result, error};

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
    let (program, options) = if properties.takes_spirv {
        (create_program_with_il(memory.context(), module.spirv).context("clCreateProgramWithIL")?, "")
    } else {
        let program = create_program_with_source(memory.context(), &[module.source]);
        (program.context("clCreateProgramWithSource")?, module.options)
    };
    // SAFETY: the new reference is ours.
    let program = unsafe { Handle::new(program, release_program) };
    let division =
        if properties.arithmetic.f32_division { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
    // Some drivers print how many warnings there were.
    let options = CString::new(format!("-w {options} {division}")).unwrap_or_default();
    let built = build_program(program.raw(), &[memory.device()], &options, None, ptr::null_mut());
    built.context("clBuildProgram").map_err(|cause| {
        let log = text_of(get_program_build_data(program.raw(), memory.device(), CL_PROGRAM_BUILD_LOG));
        error!(Device, "cannot build the kernels for {}: {cause}: {log}", properties.name)
    })?;
    Ok(program)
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
                let kernel = create_kernel(program.raw(), name).context("clCreateKernel")?;
                // SAFETY: the new reference is ours. It keeps the program alive.
                kernels.push(unsafe { Handle::new(kernel, release_kernel) });
                let most = get_kernel_work_group_data(kernel, memory.device(), CL_KERNEL_WORK_GROUP_SIZE);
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
                    (Argument::Pointer(address), None) => {
                        set_kernel_arg_svm_pointer(kernel, index, address.cast())
                    }
                    (Argument::Value(bytes), _) => {
                        set_kernel_arg(kernel, index, bytes.len(), bytes.as_ptr().cast())
                    }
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
        // An empty list must be null.
        let (waits, after) =
            (after.len() as cl_uint, if after.is_empty() { ptr::null() } else { events.as_ptr() });
        // SAFETY: the caller vouches for the memory, and the events have not been released.
        let event = unsafe {
            match (command, self.usm) {
                (Command::Copy { source, destination, bytes }, Some(usm)) => usm
                    .copy(queue, (source, destination), bytes, (waits, after))
                    .context("clEnqueueMemcpyINTEL"),
                (Command::Copy { source, destination, bytes }, None) => enqueue_svm_mem_cpy(
                    queue,
                    CL_NON_BLOCKING,
                    destination.cast(),
                    source.cast(),
                    bytes,
                    waits,
                    after,
                )
                .context("clEnqueueSVMMemcpy"),
                (Command::Launch(launch), _) => {
                    self.set_arguments(&launch)?;
                    let (kernel, items) =
                        (self.kernels[launch.kernel].raw(), launch.groups * launch.group_size);
                    enqueue_nd_range_kernel(
                        queue,
                        kernel,
                        1,
                        ptr::null(),
                        &items,
                        &launch.group_size,
                        waits,
                        after,
                    )
                    .context("clEnqueueNDRangeKernel")
                }
            }
        };
        let event = Event(event?.expose_provenance());
        // SAFETY: nobody else has the event, and OpenCL keeps it for as long as its command needs it.
        flush(queue).context("clFlush").inspect_err(|_| unsafe { self.release(event) })?;
        Ok(event)
    }

    unsafe fn has_finished(&mut self, event: Event) -> Result<bool> {
        is_complete(raw(event), "a copy or a kernel on an OpenCL device")
    }

    unsafe fn release(&mut self, event: Event) {
        // SAFETY: the reference came from `submit`.
        _ = unsafe { release_event(raw(event)) };
    }

    fn drain(&mut self) {
        for queue in &self.queues {
            _ = finish(queue.raw());
        }
    }
}
