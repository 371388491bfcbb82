//! What comes from a process without the secret, to either end of a start-up's handshake.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| oxccl::fuzz::handshake(data));
