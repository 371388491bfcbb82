//! The backend on the first OpenCL device: `cargo test -p oxccl-opencl -- --ignored`.

mod streams;

use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{env, thread};

use oxccl_backend::MemoryKind;
use oxccl_opencl::{Arithmetic, Device};
use oxccl_testkit::device as contract;

fn device() -> Device {
    Device::all().unwrap().remove(0)
}

macro_rules! checks {
    ($module:ident: $device:expr) => {
        mod $module {
            use super::*;

            checks!(@ $device; every_reduction_gives_the_cpus_bits, buffers_lie_anywhere_at_any_alignment);
            checks!(@ $device; every_pair_of_8_bit_floats_is_exact);
            checks!(@ $device; every_half_is_exact, long_buffers_go_in_pieces, conversions_give_the_cpus_bits);

            #[test]
            #[ignore = "needs an OpenCL device"]
            fn work_seems_to_run_in_order() {
                (0..3).for_each(|seed| contract::work_seems_to_run_in_order(&*$device, seed));
            }
        }
    };
    (@ $device:expr; $($check:ident),*) => {$(
        #[test]
        #[ignore = "needs an OpenCL device"]
        fn $check() {
            contract::$check(&*$device);
        }
    )*};
}

static LIMITED: LazyLock<Arc<dyn oxccl_backend::Device>> =
    LazyLock::new(|| device().limited(Arithmetic::NONE).shared());

checks!(on_the_device: device().shared());
checks!(with_floats_on_the_host: LIMITED.clone());

#[test]
#[ignore = "needs an OpenCL device"]
fn memory_is_as_promised() {
    contract::memory_is_as_promised(&*device().shared());
}

#[test]
#[ignore = "needs an OpenCL device"]
fn threads_allocate_and_free_at_once() {
    let device = device().shared();
    let churn = || (0..200).for_each(|bytes| drop(device.allocate(MemoryKind::Device, 800 + bytes).unwrap()));
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(churn))));
}

/// So that a run which means to test one runtime cannot pass on another.
#[test]
#[ignore = "needs an OpenCL device"]
fn the_device_is_the_one_meant() {
    let device = device();
    let memory = if device.has_usm() { "USM" } else { "SVM" };
    let kernels = if device.takes_spirv() { "SPIR-V" } else { "source" };
    let description = format!("{}: {memory}, {kernels}", device.shared().name());
    println!("{description}");
    assert!(description.contains(&env::var("TEST_OPENCL_EXPECT").unwrap_or_default()), "{description}");
}

#[test]
fn without_a_device_the_error_says_what_to_install() {
    const NAME: &str = "without_a_device_the_error_says_what_to_install";
    if env::var_os(NAME).is_some() {
        let error = oxccl_opencl::devices().err().expect("a device was found");
        return assert!(error.message().contains("install "), "{error}");
    }
    let no_vendors = tempfile::tempdir().unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.arg(NAME).env(NAME, "").env("OCL_ICD_VENDORS", no_vendors.path()).env_remove("OCL_ICD_FILENAMES");
    let output = child.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
