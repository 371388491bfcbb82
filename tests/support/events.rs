//! Named events among processes. They are files, so they owe nothing to the library under test.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use tempfile::NamedTempFile;

pub struct Events(PathBuf);

impl Events {
    pub fn new(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn signal(&self, event: &str, text: &str) {
        // Renamed into place, so that no reader sees half of the text.
        let mut file = NamedTempFile::new_in(&self.0).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.persist(self.path(event)).unwrap();
    }

    /// `None` until it is signalled.
    pub fn text(&self, event: &str) -> Option<String> {
        fs::read_to_string(self.path(event)).ok()
    }

    fn path(&self, event: &str) -> PathBuf {
        self.0.join(format!("{event}.event"))
    }
}

pub fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::sleep(Duration::from_millis(2)),
        }
    }
}
