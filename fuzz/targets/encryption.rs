//! The handshake and the records of an encrypted stream.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| oxccl_tcp::fuzz::encryption(data));
