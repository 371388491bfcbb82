//! Compiling the kernels, and launching them.

use std::ffi::CStr;
use std::ptr;

use oxccl_backend::{Error, Result, error};
use oxccl_gpu::{Argument, Launch, Module};

use crate::call::{Owned, api, text};
use crate::context::Context;
use crate::sys::*;

/// Without the first, Intel's compiler counts offsets into an allocation in 32 bits.
const OPTIONS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";
const OPTIONS_WITH_DIVISION: &CStr =
    c"-ze-opt-greater-than-4GB-buffer-required -cl-fp32-correctly-rounded-divide-sqrt";

pub struct Kernels {
    // Before the modules, which must outlive them.
    kernels: Vec<Kernel>,
    modules: Vec<Owned<_ze_module_handle_t>>,
    pub max_group_size: usize,
    max_groups: usize,
}

struct Kernel {
    handle: Owned<_ze_kernel_handle_t>,
    group_size: usize,
}

impl Kernels {
    pub fn load(context: &Context, modules: &[Module]) -> Result<Self> {
        let stype = ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES;
        let empty = ze_device_compute_properties_t { stype, ..Default::default() };
        // SAFETY: any thread may ask.
        let limits = unsafe { get!(zeDeviceGetComputeProperties(context.device()), empty)? };
        let max_group_size = limits.maxTotalGroupSize.min(limits.maxGroupSizeX) as usize;
        let max_groups = limits.maxGroupCountX as usize;

        let mut loaded = Self { kernels: Vec::new(), modules: Vec::new(), max_group_size, max_groups };
        for module in modules {
            let compiled = loaded.modules.push_mut(compile(context, module.spirv)?).raw();
            for name in module.kernels {
                let stype = ZE_STRUCTURE_TYPE_KERNEL_DESC;
                let description =
                    ze_kernel_desc_t { stype, pKernelName: name.as_ptr(), ..Default::default() };
                // SAFETY: the module has been built.
                let handle = unsafe { create!(zeKernelCreate(compiled, &description), zeKernelDestroy)? };
                loaded.kernels.push(Kernel { handle, group_size: 0 });
            }
        }
        Ok(loaded)
    }

    /// Gives a kernel its arguments, which a list copies when the launch is appended. The driver keeps the
    /// allocations that they name resident.
    pub fn prepare(&mut self, launch: &Launch<'_>) -> Result<ze_kernel_handle_t> {
        if launch.groups > self.max_groups {
            // Intel's GPUs take 2^32 - 1, which no launch comes near.
            return Err(error!(
                Device,
                "the device runs {} groups at once, not {}", self.max_groups, launch.groups
            ));
        }
        let kernel = &mut self.kernels[launch.kernel];
        let raw = kernel.handle.raw();
        if kernel.group_size != launch.group_size {
            // SAFETY: this thread alone has the kernel.
            unsafe { call!(zeKernelSetGroupSize(raw, launch.group_size as u32, 1, 1))? };
            kernel.group_size = launch.group_size;
        }
        for (index, argument) in (0..).zip(launch.arguments) {
            let (bytes, value) = match argument {
                Argument::Pointer(address) => (size_of_val(address), ptr::from_ref(address).cast()),
                Argument::Value(value) => (value.len(), value.as_ptr().cast()),
            };
            // SAFETY: as above, and the value has that many bytes.
            unsafe { call!(zeKernelSetArgumentValue(raw, index, bytes, value))? };
        }
        Ok(raw)
    }
}

fn compile(context: &Context, spirv: &[u8]) -> Result<Owned<_ze_module_handle_t>> {
    let options = if context.arithmetic.f32_division { OPTIONS_WITH_DIVISION } else { OPTIONS };
    let description = ze_module_desc_t {
        stype: ZE_STRUCTURE_TYPE_MODULE_DESC,
        format: ZE_MODULE_FORMAT_IL_SPIRV,
        inputSize: spirv.len(),
        pInputModule: spirv.as_ptr(),
        pBuildFlags: options.as_ptr(),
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
