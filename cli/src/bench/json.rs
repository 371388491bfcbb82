//! The JSON document, and where it goes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::measure::Row;

/// Goes up when a field changes its meaning or goes away, and not when one is added.
const FORMAT: u32 = 1;

/// What the figures were measured on.
#[derive(Default, Serialize)]
pub struct Setup {
    pub version: &'static str,
    pub ranks: usize,
    pub pinned: bool,
    pub windows: bool,
    /// The backend whose memory the buffers are in.
    pub device: Option<&'static str>,
    /// `back-to-back` or `per-call`.
    pub method: &'static str,
    pub late_us: Option<f64>,
    /// A cache line's round trip, if the limits are measured.
    pub round_trip_us: Option<f64>,
    pub backends: BTreeMap<&'static str, String>,
    pub settings: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
struct Document<'a> {
    format: u32,
    #[serde(flatten)]
    setup: &'a Setup,
    wrong: u64,
    results: &'a [Row],
}

pub enum Destination {
    Stdout,
    /// An existing file is held open, since a pipe's reader would exit if it were closed.
    File {
        path: PathBuf,
        existing: Option<File>,
    },
}

impl Destination {
    /// Proves that `path` can be written. It stays as it is until the run has finished.
    pub fn check(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::Stdout);
        }
        let existing = match File::create_new(path) {
            Ok(_) => fs::remove_file(path).map(|()| None),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                File::options().append(true).create(true).open(path).map(Some)
            }
            Err(error) => Err(error),
        };
        Ok(Self::File {
            path: path.into(),
            existing: existing.with_context(|| format!("cannot write {path:?}"))?,
        })
    }

    pub fn write(self, setup: &Setup, results: &[Row], wrong: u64) -> Result<()> {
        let text = serde_json::to_string_pretty(&Document { format: FORMAT, setup, wrong, results })? + "\n";
        let (written, name) = match self {
            Self::Stdout => (crate::print(io::stdout(), &text).map(drop), "standard output".into()),
            Self::File { path, existing } => (replace(&path, existing, &text), format!("{path:?}")),
        };
        written.with_context(|| {
            let _ = io::stderr().write_all(text.as_bytes());
            format!("cannot write {name}, so the JSON is above")
        })
    }
}

fn replace(path: &Path, existing: Option<File>, text: &str) -> io::Result<()> {
    match existing {
        Some(mut stream) if !stream.metadata()?.is_file() => stream.write_all(text.as_bytes()),
        _ => fs::write(path, text),
    }
}
