//! An id is refused with a reason, or prints as text that gives the same id.

#![no_main]

use oxccl::{ErrorKind, UniqueId};

libfuzzer_sys::fuzz_target!(|text: &str| match text.parse::<UniqueId>() {
    Ok(id) => {
        assert!(id.to_string().len() < 128);
        assert_eq!(id.to_string().parse(), Ok(id));
    }
    Err(error) => assert!(error.kind() == ErrorKind::InvalidArgument && error.message().len() < 100),
});
