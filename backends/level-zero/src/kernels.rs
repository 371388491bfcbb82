//! Compiling the kernels, and launching them.

use std::ffi::CStr;
use std::ptr;
use std::sync::Mutex;

use oxccl_backend::gpu::{Kernel, Launch, Limits};
use oxccl_backend::{Error, Result, error};
use oxccl_gpu::KERNELS;

use crate::call::{Owned, api, lock, text};
use crate::context::Context;
use crate::sys::*;

/// Without it, Intel's compiler counts offsets into an allocation in 32 bits.
const OPTIONS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";

const MAX_THREADS: usize = 512;
/// How many work-items a hardware thread usually runs.
const SIMD_WIDTH: usize = 16;

pub struct Kernels {
    /// In the order of [`KERNELS`], and then those that are exported. They go before the module.
    handles: Mutex<Vec<Owned<_ze_kernel_handle_t>>>,
    module: Owned<_ze_module_handle_t>,
    pub limits: Limits,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        const EXACT: u32 =
            ZE_DEVICE_FP_FLAG_DENORM | ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST;
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES;
        let arithmetic = ze_device_module_properties_t { stype, ..Default::default() };
        let stype = ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES;
        let sizes = ze_device_compute_properties_t { stype, ..Default::default() };
        // SAFETY: any thread may ask.
        let (arithmetic, sizes) = unsafe {
            let device = context.device();
            (
                get!(zeDeviceGetModuleProperties(device), arithmetic)?,
                get!(zeDeviceGetComputeProperties(device), sizes)?,
            )
        };
        let has_exact_f32 = arithmetic.fp32flags & EXACT == EXACT;
        let module = compile(context)?;

        let mut threads = MAX_THREADS.min(sizes.maxTotalGroupSize.min(sizes.maxGroupSizeX) as usize);
        let mut handles = Vec::new();
        for name in KERNELS {
            let kernel = handles.push_mut(create(&module, name)?).raw();
            let empty =
                ze_kernel_properties_t { stype: ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES, ..Default::default() };
            // SAFETY: the kernel exists.
            let own = unsafe { get!(zeKernelGetProperties(kernel), empty)? };
            threads = threads.min((own.maxSubgroupSize * own.maxNumSubgroups) as usize) / 64 * 64;
        }
        if threads == 0 {
            return Err(error!(Device, "{} cannot run work-groups of 64 items", context.name));
        }
        for kernel in &handles {
            // SAFETY: this thread alone has the kernel.
            unsafe { call!(zeKernelSetGroupSize(kernel.raw(), threads as u32, 1, 1))? };
        }
        let blocks =
            (context.hardware_threads * SIMD_WIDTH / threads).clamp(1, sizes.maxGroupCountX.max(1) as usize);
        let limits = Limits {
            threads,
            blocks,
            blocks_run_together: false,
            has_exact_f32,
            is_time_sliced: false,
            free_waits: false,
            has_long_arguments: false,
            has_one_queue: false,
            orders_replays: false,
        };
        Ok(Self { handles: Mutex::new(handles), module, limits })
    }

    /// A kernel whose arguments the caller alone sets, and its module.
    pub fn export(&self, kernel: Kernel) -> Result<(ze_module_handle_t, ze_kernel_handle_t)> {
        let made = create(&self.module, KERNELS[kernel as usize])?;
        Ok((self.module.raw(), lock(&self.handles).push_mut(made).raw()))
    }

    /// # Safety
    /// The list is open, of the kernels' device, and not in use by another thread. The launch is as
    /// [`KernelQueue::launch`](oxccl_backend::gpu::KernelQueue::launch) asks.
    pub unsafe fn append(&self, list: ze_command_list_handle_t, launch: &Launch<'_>) -> Result<()> {
        let Launch { kernel, blocks, pointers, structure } = *launch;
        let groups = ze_group_count_t { groupCountX: blocks as u32, groupCountY: 1, groupCountZ: 1 };
        // The list copies the arguments when the launch is appended.
        let handles = lock(&self.handles);
        let kernel = handles[kernel as usize].raw();
        // SAFETY: this thread alone has the kernel, and each value has as many bytes as is said.
        unsafe {
            for (index, pointer) in (0..).zip(pointers) {
                // Intel's driver skips a null value that is unchanged, but looks a null address up.
                let value = if pointer.is_null() { ptr::null() } else { ptr::from_ref(pointer).cast() };
                call!(zeKernelSetArgumentValue(kernel, index, size_of_val(pointer), value))?;
            }
            let last = pointers.len() as u32;
            call!(zeKernelSetArgumentValue(kernel, last, size_of_val(structure), structure.as_ptr().cast()))?;
            call!(zeCommandListAppendLaunchKernel(list, kernel, &groups, ptr::null_mut(), 0, ptr::null_mut()))
        }
    }
}

fn create(module: &Owned<_ze_module_handle_t>, name: &CStr) -> Result<Owned<_ze_kernel_handle_t>> {
    // The kernels follow addresses that are not arguments.
    const ANY: u32 = ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST
        | ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
        | ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
    let stype = ZE_STRUCTURE_TYPE_KERNEL_DESC;
    let description = ze_kernel_desc_t { stype, pKernelName: name.as_ptr(), ..Default::default() };
    // SAFETY: the module has been built, and this thread alone has the kernel.
    unsafe {
        let kernel = create!(zeKernelCreate(module.raw(), &description), zeKernelDestroy)?;
        call!(zeKernelSetIndirectAccess(kernel.raw(), ANY)).map(|()| kernel)
    }
}

fn compile(context: &Context) -> Result<Owned<_ze_module_handle_t>> {
    let spirv = oxccl_gpu::spirv();
    let description = ze_module_desc_t {
        stype: ZE_STRUCTURE_TYPE_MODULE_DESC,
        format: ZE_MODULE_FORMAT_IL_SPIRV,
        inputSize: size_of_val(&*spirv),
        pInputModule: spirv.as_ptr().cast(),
        pBuildFlags: OPTIONS.as_ptr(),
        ..Default::default()
    };
    let (mut module, mut log) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the description outlives the call. The log is ours, even if the build fails.
    unsafe {
        let built =
            call!(zeModuleCreate(context.raw(), context.device(), &description, &mut module, &mut log));
        let log = Owned::new(log, api().zeModuleBuildLogDestroy);
        if let Err(error) = built {
            let said = if log.raw().is_null() {
                Ok(Vec::new())
            } else {
                list!(zeModuleBuildLogGetString(log.raw()), 0)
            };
            let (name, said) = (&context.name, text(&said.unwrap_or_default()));
            return Err(Error::new(
                error.kind(),
                format!("cannot compile kernels for {name}: {error} {said}"),
            ));
        }
        Ok(Owned::new(module, api().zeModuleDestroy))
    }
}
