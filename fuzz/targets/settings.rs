//! The first byte chooses a setting, and the rest is its value. One that is refused changes nothing, and
//! its error is one short line.

#![no_main]

use oxccl::{ErrorKind, Settings};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, value)) = data.split_first() else { return };
    let (mut settings, value) = (Settings::default(), String::from_utf8_lossy(value));
    let before = settings.describe();
    let name = before.get(usize::from(choice) % (before.len() + 1)).map_or(&*value, |setting| setting.name);
    let outcome = settings.set(name, &value);
    let after = settings.describe();
    if let Err(error) = outcome {
        assert_eq!((error.kind(), after), (ErrorKind::InvalidArgument, before));
        assert!(error.message().len() < 1000 && !error.message().contains('\n'), "{error}");
    }
});
