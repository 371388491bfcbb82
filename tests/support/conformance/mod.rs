//! Makes calls and judges their results, for the conformance and cluster suites.
//!
//! A [`setup::Setup`] says where the ranks and their buffers are. The [`model`] works out what each rank gives
//! and must get in a [`case`], and the [`runner`] makes the calls.

pub mod call;
pub mod case;
pub mod counts;
pub mod memory;
pub mod model;
pub mod runner;
pub mod setup;
pub mod user_stream;
pub mod values;
