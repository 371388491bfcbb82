//! What every transport must do. A transport's tests run the suite so:
//!
//! ```ignore
//! oxccl_testkit::transport_suite!(loopback, || Box::new(MyEndpoint::open().unwrap()));
//! ```

pub mod cases;
pub mod rank;

use rank::{Open, Rank};

/// Runs a closure on so many new ranks, as [`rank::run`] does with threads.
pub type Launch = fn(Open, usize, &(dyn Fn(&mut Rank) + Sync));

/// The transport under test, and how its ranks start.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub open: Open<'a>,
    pub launch: Launch,
}

impl<'a> Subject<'a> {
    pub fn on_threads(open: Open<'a>) -> Self {
        Self { open, launch: |open, size, body| rank::run(open, size, body) }
    }

    fn run(self, size: usize, body: impl Fn(&mut Rank) + Sync) {
        (self.launch)(self.open, size, &body);
    }
}

/// Makes a module `$name` with one test for each case. `$open` is an [`Open`], and the ranks are threads
/// unless a [`Launch`] follows it. Attributes before `$name`, such as `#[ignore]`, go on every test.
#[macro_export]
macro_rules! transport_suite {
    ($(#[$mark:meta])* $name:ident, $open:expr) => {
        $crate::transport_suite!(@module $(#[$mark])* $name, $crate::transport::Subject::on_threads(&$open));
    };
    ($(#[$mark:meta])* $name:ident, $open:expr, $launch:expr) => {
        $crate::transport_suite!(@module $(#[$mark])* $name, $crate::transport::Subject { open: &$open, launch: $launch });
    };
    (@module $(#[$mark:meta])* $name:ident, $subject:expr) => {
        mod $name {
            #[allow(unused_imports, reason = "for the caller's expressions")]
            use super::*;

            $crate::transport_suite!(@cases #[cfg_attr(all(), test $(, $mark)*)] $subject,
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
    (@cases #[$marks:meta] $subject:expr, $($case:ident)+) => {$(
        #[$marks]
        fn $case() {
            $crate::transport::cases::$case($subject)
        }
    )+};
}
