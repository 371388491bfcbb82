//! What every backend and transport must do. To put one to the test, add a line to the list below.
//!
//! [`suites`] says which tests a [`Setup`] runs, and each of the [`scenarios`] lists cases for it.

#[macro_use]
mod suites;

mod caller;
mod compression;
#[cfg(feature = "cuda")]
mod cuda;
mod failures;
#[allow(dead_code, reason = "a build may have no backend for devices")]
mod graphs;
mod harness;
mod host_ordered;
#[allow(dead_code, reason = "a build may have no backend for devices")]
mod host_stages;
#[allow(dead_code, reason = "a build may have no backend for devices")]
mod kernels;
#[cfg(feature = "level-zero")]
mod level_zero;
mod limits;
#[allow(dead_code, reason = "a build may have no backend for devices")]
mod one_sided;
#[cfg(feature = "opencl")]
mod opencl;
#[cfg(feature = "level-zero")]
mod over_nics;
mod queue_faults;
mod scenarios;
mod staging;
mod streams;

use oxccl_tests::conformance::memory::{Side, host, late, late_window, window};
use oxccl_tests::conformance::setup::{Setup, Variables};

for_each_setup! {
    on_host [all]: Setup::new(|_, _| host).env(|_| kernel_copy("on")),
    with_teams [all]: Setup::new(|_, _| host).only_at(&[2]).env(|_| vec![("OMP_NUM_THREADS", "4".into()), ("OMP_PROC_BIND", "close".into())]),
    in_windows [all]: Setup::new(|_, _| window).env(|_| kernel_copy("off")),
    in_windows_on_some_ranks [all]: Setup::new(|rank, _| [window, host][rank % 2]).env(|_| kernel_copy("on")),
    with_inputs_in_windows [all]: Setup::new(|_, side| if side == Side::Input { window } else { host }),
    in_some_windows_without_the_kernel [all]: Setup::new(|rank, _| [window, host][rank % 2]).only_at(&[3]).env(|_| kernel_copy("off")),
    on_a_late_device [all, streams, failures, deaths]: Setup::new(|_, _| late),
    as_threads_on_late_devices [results, streams]: Setup::new(|_, _| late).only_at(&[3]).as_threads(),
    in_windows_on_a_late_device [all]: Setup::new(|_, _| late_window).only_at(&[3]),
    on_late_devices_over_tcp [streams, failures, compression]: Setup::new(|_, _| late).env(|_| vec![("OXCCL_TRANSPORT", "tcp".into())]).in_any_order(),
    on_a_late_device_and_the_host [all]: Setup::new(|rank, side| match (rank % 3, side) {
        (0, _) | (2, Side::Output) => late,
        (1, Side::Input) => window,
        _ => host,
    }),
    over_tcp [all, compression]: Setup::new(|_, _| host).env(|_| vec![("OXCCL_TRANSPORT", "tcp".into())]).in_any_order(),
    #[ignore = "needs libfabric"]
    over_ofi [all]: Setup::new(|_, _| host).env(|_| oxccl_tests::over_libfabric()).in_any_order(),
    on_uneven_hosts [all, compression]: Setup::new(|rank, _| [window, host][rank % 2]).env(uneven_hosts).in_any_order(),
    on_two_hosts [all, compression, choice_of_compression]: Setup::new(|_, _| host).env(|rank| [on_host_number(rank % 2), kernel_copy("on")].concat()).in_any_order(),
    in_windows_on_two_hosts [all]: Setup::new(|_, _| window).only_at(&[5]).env(|rank| [on_host_number(rank % 2), kernel_copy("on")].concat()).in_any_order(),
    on_uneven_hosts_reproducibly [all]: Setup::new(|_, _| host).env(|rank| [uneven_hosts(rank), reproducibly()].concat()),
    on_uneven_hosts_with_late_devices [all, compression]: Setup::new(|rank, _| [late, host, host][rank % 3]).env(|rank| [uneven_hosts(rank), kernel_copy("on")].concat()).in_any_order(),
}

#[cfg(feature = "mpi")]
for_each_setup! {
    over_mpi [all]: Setup::new(|_, _| host).with_mpi().env(|_| vec![("OXCCL_TRANSPORT", "mpi".into())]).in_any_order(),
}

/// Hosts of 1, 2, 3 and 4 ranks occur, and their ranks are not in runs.
fn uneven_hosts(rank: usize) -> Variables {
    on_host_number([0, 1, 0, 2, 1, 0, 1, 0][rank])
}

fn on_host_number(number: usize) -> Variables {
    vec![("OXCCL_HOST_ID", format!("host {number}"))]
}

/// The default depends on the machine.
fn kernel_copy(switch: &str) -> Variables {
    vec![("OXCCL_KERNEL_COPY", switch.into())]
}

/// Kernels then reach their peers through the host's memory.
#[cfg(any(feature = "cuda", feature = "level-zero"))]
fn without_mapping() -> Variables {
    vec![("OXCCL_DEVICE_MAPPING", "off".into())]
}

fn reproducibly() -> Variables {
    vec![("OXCCL_REPRODUCIBLE", "1".into())]
}
