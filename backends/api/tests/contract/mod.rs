//! What every transport must do. A transport's crate depends on `libc`, and runs the suite so:
//!
//! ```ignore
//! #[path = "../../api/tests/contract/mod.rs"]
//! mod contract;
//!
//! contract::suite!(loopback, || Box::new(MyEndpoint::open().unwrap()));
//! ```

pub mod cases;
pub mod rank;

/// Makes a module `$name` with one test for each case. `$open` is a [`rank::Open`]. Attributes before
/// `$name`, such as `#[ignore]`, go on every test.
macro_rules! suite {
    ($(#[$mark:meta])* $name:ident, $open:expr) => {
        mod $name {
            #[allow(unused_imports, reason = "for the caller's expressions")]
            use super::*;

            $crate::contract::suite!(@cases #[cfg_attr(all(), test $(, $mark)*)] $open,
                an_endpoint_describes_itself
                every_size_arrives_at_any_alignment
                a_receive_takes_a_shorter_message
                many_transfers_are_in_flight_both_ways
                every_rank_reaches_every_other
                neither_stream_holds_the_other_up
                a_small_send_finishes_before_its_receive
                a_finished_send_needs_no_more_polls
                finished_sends_outlive_their_transport
                a_late_receiver_loses_nothing
                a_sleeping_receiver_is_woken
                an_idle_transport_is_quiet
                another_tag_is_not_delivered
                a_longer_message_is_a_fault
                abandoned_memory_is_left_alone
                registered_memory_carries_messages
            );
        }
    };
    (@cases #[$marks:meta] $open:expr, $($case:ident)+) => {$(
        #[$marks]
        fn $case() {
            $crate::contract::cases::$case(&$open)
        }
    )+};
}

pub(crate) use suite;
