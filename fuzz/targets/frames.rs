//! What comes from a rank that holds the secret: on a control link, and in a start-up's exchange.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    oxccl::fuzz::control_link(data);
    oxccl::fuzz::exchange(data);
});
