//! What every backend and transport must do. To put one to the test, add a line to the list below.
//!
//! A [`Setup`] says where the ranks and their buffers are. Each of the [`scenarios`] lists cases for it.
//! The [`model`] works out what each rank gives and must get, and the [`runner`] makes the calls.

#[path = "../../backends/cpu/tests/cpu/reference.rs"]
mod reference;
#[path = "../support/mod.rs"]
mod support;

mod call;
mod case;
mod counts;
mod harness;
mod limits;
mod memory;
mod model;
mod queue_faults;
mod runner;
mod scenarios;
mod setup;
mod values;

use memory::{Side, host, late, window};
use setup::Setup;

scenarios::for_each_setup! {
    on_host: Setup::new(|_, _| host),
    in_windows: Setup::new(|_, _| window),
    in_windows_on_some_ranks: Setup::new(|rank, _| [window, host][rank % 2]),
    with_inputs_in_windows: Setup::new(|_, side| if side == Side::Input { window } else { host }),
    on_a_late_device: Setup::new(|_, _| late),
    on_a_late_device_and_the_host: Setup::new(|rank, side| match (rank % 3, side) {
        (0, _) | (2, Side::Output) => late,
        (1, Side::Input) => window,
        _ => host,
    }),
    with_exact_inputs: Setup::new(|_, _| host).env(|rank| vec![("OXCCL_SPIN", format!("{rank}ms"))]).in_any_order(),
}
