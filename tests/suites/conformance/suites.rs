//! Which tests a set-up runs.

/// Makes a module for each set-up, with the tests of the suites in its brackets.
macro_rules! for_each_setup {
    ($($(#[$mark:meta])? $name:ident $suites:tt: $setup:expr,)+) => {$(
        mod $name {
            use super::*;
            for_each_setup!(@suites [$(#[$mark])?] $setup; $suites);
        }
    )+};
    (@suites $marks:tt $setup:expr; [$($suite:ident),+]) => {$(
        for_each_setup!(@$suite $marks $setup);
    )+};
    // What any call must give.
    (@results $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; scenarios:
            counts_around_every_boundary,
            every_type_and_op_on_every_instruction_set,
            every_root_in_and_out_of_place,
            sends_and_receives_in_any_order,
            a_late_rank_is_not_overrun,
            split_communicators,
            the_same_bits_on_every_rank_and_in_every_run
        );
    };
    // And where the host's algorithms make the calls.
    (@all $marks:tt $setup:expr) => {
        for_each_setup!(@results $marks $setup);
        for_each_setup!(@tests $marks $setup; scenarios:
            every_algorithm,
            large_buffers_with_default_settings,
            a_barrier_waits_for_every_rank,
            ranks_as_threads
        );
    };
    (@kernels $marks:tt $setup:expr) => {
        for_each_setup!(@results $marks $setup);
        for_each_setup!(@tests $marks $setup; kernels:
            large_buffers,
            counters_wrap
        );
    };
    // The kernels' arithmetic, which is the same in every set-up.
    (@arithmetic $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; kernels: every_pair_of_8_bit_floats);
    };
    (@graphs $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; graphs: replays_of_graphs_mix_with_direct_calls);
    };
    // For a device that orders replays, and then for one that cannot.
    (@ordered_replays $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; graphs: replays_keep_their_order_with_calls_in_other_streams);
    };
    (@unordered_replays $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; graphs: replays_that_run_out_of_order_are_named);
    };
    // For where a call does not keep its thread waiting.
    (@streams $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; streams:
            a_warm_call_returns_before_its_peer_has_come,
            a_call_outlasts_its_communicator,
            a_request_finishes_with_its_call,
            calls_in_two_streams_keep_their_order,
            calls_on_the_host_mix_with_calls_in_streams,
            a_root_on_the_host_may_have_run_ahead_of_the_first_call_in_a_stream,
            a_scalar_on_the_device_is_read_in_the_stream_s_order,
            an_invalid_argument_is_refused_at_once_and_holds_nothing_up
        );
    };
    (@one_sided $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; one_sided:
            puts_and_waits_keep_their_place_in_a_stream_and_in_a_graph,
            a_signal_does_not_overtake_a_put_in_another_stream,
            a_wait_that_fails_names_the_peer_and_stops_its_stream
        );
    };
    // For kernels on one host.
    (@buffering $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; kernels:
            sends_of_4_mib_complete_without_their_receivers,
            the_first_collective_holds_up_no_send_of_another_thread
        );
    };
    // For kernels on two hosts, which have the even and the odd ranks.
    (@host_stages $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; host_stages:
            only_a_rank_s_own_slice_leaves_its_device,
            long_all_reduces_of_any_type_and_length,
            a_neighbour_that_disagrees_or_is_late_is_named,
            a_neighbour_s_death_is_named
        );
    };
    // For ranks on several hosts.
    (@compression $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; compression:
            compressed_results_keep_their_bound_and_are_the_same_on_every_rank
        );
    };
    (@choice_of_compression $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; compression:
            only_long_calls_that_ask_are_compressed,
            ranks_that_disagree_about_compression_are_named
        );
    };
    // For a GPU with dma-bufs, under libfabric's stand-in.
    (@over_nics $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; over_nics:
            long_messages_go_from_device_to_device,
            where_device_memory_fails_messages_use_registered_pinned_memory,
            a_nic_that_loses_the_device_fails_the_call,
            a_collective_s_pinned_copy_is_written_in_place
        );
    };
    (@failures $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; failures:
            disagreements_are_named,
            a_timeout_is_named,
            an_abort_ends_every_wait,
            a_failed_call_stops_its_stream_until_an_abort_a_shrink_or_a_drop,
            a_call_on_a_failed_communicator_stops_its_stream_too,
            one_setting_lets_the_stream_go_on
        );
    };
    // For ranks that are processes.
    (@deaths $marks:tt $setup:expr) => {
        for_each_setup!(@tests $marks $setup; failures:
            a_death_is_named,
            a_process_that_never_asks_for_the_error_is_ended
        );
    };
    (@tests $marks:tt $setup:expr; $module:ident: $($test:ident),+) => {$(
        for_each_setup!(@test $marks $setup; $module $test);
    )+};
    (@test [$($mark:tt)*] $setup:expr; $module:ident $test:ident) => {
        #[test]
        $($mark)*
        fn $test() {
            crate::$module::$test(&$setup);
        }
    };
}
