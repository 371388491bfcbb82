//! A device's properties.

use std::ptr;

use crate::scheduler::Arithmetic;
use opencl_sys::{
    CL_DEVICE_DOUBLE_FP_CONFIG, CL_DEVICE_EXTENSIONS, CL_DEVICE_IL_VERSION, CL_DEVICE_NAME,
    CL_DEVICE_PLATFORM, CL_DEVICE_SINGLE_FP_CONFIG, CL_DEVICE_SVM_CAPABILITIES,
    CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, CL_DEVICE_SVM_FINE_GRAIN_BUFFER, CL_DEVICE_TYPE, CL_DEVICE_TYPE_CPU,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_FP_DENORM, CL_FP_INF_NAN, CL_FP_ROUND_TO_NEAREST, cl_device_id,
};
use oxccl_backend::{Result, error};

use crate::api;
use crate::handle::{text_of, value_of};
use crate::usm::Usm;

pub struct Properties {
    pub name: String,
    pub is_cpu: bool,
    pub arithmetic: Arithmetic,
    pub takes_spirv: bool,
    /// Without it, the device has SVM.
    pub usm: Option<Usm>,
    pub has_fine_grained_svm: bool,
}

impl Properties {
    /// Fails for a device that has neither USM nor SVM, since its memory has no addresses.
    ///
    /// # Safety
    /// `device` is alive.
    pub unsafe fn of(device: cl_device_id) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let info = |parameter| unsafe { api::device_info(device, parameter) };
        let text = |parameter| text_of(info(parameter));
        let bits = |parameter| value_of::<u64>(info(parameter));
        let has = |parameter, wanted| bits(parameter) & wanted == wanted;

        let name = text(CL_DEVICE_NAME);
        let platform = ptr::with_exposed_provenance_mut(bits(CL_DEVICE_PLATFORM) as usize);
        let has_usm = text(CL_DEVICE_EXTENSIONS).contains("cl_intel_unified_shared_memory");
        let usm = if has_usm { Usm::of(platform) } else { None };
        if usm.is_none() && !has(CL_DEVICE_SVM_CAPABILITIES, CL_DEVICE_SVM_COARSE_GRAIN_BUFFER) {
            return Err(error!(Device, "the OpenCL device '{name}' has neither USM nor SVM"));
        }
        let ieee = CL_FP_DENORM | CL_FP_INF_NAN | CL_FP_ROUND_TO_NEAREST;
        Ok(Self {
            name,
            is_cpu: has(CL_DEVICE_TYPE, CL_DEVICE_TYPE_CPU),
            arithmetic: Arithmetic {
                f32: has(CL_DEVICE_SINGLE_FP_CONFIG, ieee),
                f32_division: has(CL_DEVICE_SINGLE_FP_CONFIG, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT),
                f64: has(CL_DEVICE_DOUBLE_FP_CONFIG, ieee),
            },
            takes_spirv: text(CL_DEVICE_IL_VERSION).contains("SPIR-V"),
            usm,
            has_fine_grained_svm: has(CL_DEVICE_SVM_CAPABILITIES, CL_DEVICE_SVM_FINE_GRAIN_BUFFER),
        })
    }
}
