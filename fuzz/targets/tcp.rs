//! The frames of a TCP session, over loopback. The first byte chooses the control or the data connection, and encryption.
//! In the rest, each run of eight bytes 0xCC stands for the id of the open channel.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    oxccl_tcp::fuzz::session(choice & 2 != 0, choice & 1 != 0, &|channel| {
        let mut bytes = data.to_vec();
        while let Some(at) = bytes.windows(8).position(|run| run == [0xCC; 8]) {
            bytes[at..at + 8].copy_from_slice(&channel.to_le_bytes());
        }
        bytes
    });
});
